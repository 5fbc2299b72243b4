// Comes after a module's -D options, just before its source.
#pragma once

#ifdef NDEBUG
#undef assert
#define assert(...) ((void)0)
#endif

// During a barrier other threads write through the same pointer, which the host's rules forbid.
#define __restrict__
#define __restrict
