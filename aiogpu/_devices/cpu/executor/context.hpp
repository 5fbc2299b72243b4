// Switching between stacks. A suspended context lives wholly on its own stack, at and above
// `lowest`, so copying those bytes away and back again preserves it.
#pragma once

#if defined(__x86_64__) && !defined(AIOGPU_PORTABLE_CONTEXT)

// swapcontext makes a system call for the signal mask, which would dominate a barrier's cost.
asm(R"(
  .pushsection .text
  .macro aiogpu_suspend
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
  .endm
aiogpu_switch_context:
  aiogpu_suspend
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
aiogpu_start_context:
  aiogpu_suspend
  mov %rdx, %rsp
  push $0
  jmp *%rcx
  .popsection
)");

struct Context {
  char* lowest;
};

#pragma GCC visibility push(hidden)
void switch_context(Context& from, const Context& to) asm("aiogpu_switch_context");
// `function` must not return.
void start_context(Context& from, char* bottom, char* top,
                   void (*function)()) asm("aiogpu_start_context");
#pragma GCC visibility pop

#else

#include <ucontext.h>

struct Context {
  char* lowest;
  ucontext_t* registers;
};

[[gnu::noinline]] inline char* below_caller() {
  constexpr int margin = 512;  // covers a red zone, and whatever swapcontext pushes
  return static_cast<char*>(__builtin_frame_address(0)) - margin;
}

[[gnu::noinline]] inline void switch_context(Context& from, const Context& to) {
  ucontext_t registers;
  from = {below_caller(), &registers};
  swapcontext(&registers, to.registers);
}

// `function` must not return.
inline void start_context(Context& from, char* bottom, char* top, void (*function)()) {
  ucontext_t registers;
  getcontext(&registers);
  registers.uc_stack.ss_sp = bottom;
  registers.uc_stack.ss_size = top - bottom;
  registers.uc_link = nullptr;
  makecontext(&registers, function, 0);
  switch_context(from, {nullptr, &registers});
}

#endif
