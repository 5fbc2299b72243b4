// Tells autograd of writes to tensors, so that a backward pass refuses one that it had saved.
//
// PyTorch raises a tensor's version at the point where it is written. Only the loop's thread can
// do that here, so it does it twice: at the submission, for what was saved before, and when the
// work has ended, for what was saved meanwhile. Neither may fall between the forward and the
// backward pass of a program that orders both on one side of the write.
#pragma once

#include "common.hpp"

namespace aiogpu {

struct Ticket;

void add_written_tensor(Work& work, nb::handle tensor);
void add_written_tensors(Work& work, const Work& other);

class TensorVersions {
 public:
  // Takes the tensors out of the work, which the pump drops without the GIL.
  void submit(Ticket& ticket, Work& work, bool held);
  void amend(Ticket& ticket, Work& work);
  // Before anyone learns of the outcome.
  void settle(Ticket& ticket);

 private:
  void finish(Ticket& ticket);

  std::size_t calls_ = 0, writers_ = 0;  // that are pending
};

}  // namespace aiogpu
