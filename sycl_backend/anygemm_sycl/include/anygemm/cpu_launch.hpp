// What the native half gives a kernel on a CPU, after its parameters.
#pragma once

namespace anygemm {

// It is aligned as the widest parameter is, so that no padding follows it.
struct alignas(16) CpuLaunch {
  // The runtime runs groups on whichever thread waits for them, and that thread's stack may be small. So
  // large stages lie in rooms on the heap, one for each group that is running.
  struct Room {
    static constexpr unsigned kBytes = 16 << 20;

    alignas(128) int taken;
    alignas(128) char bytes[kBytes];
  };

  // The kernel's machine code, as a function that any thread can call with the kernel's first argument.
  struct Function {
    unsigned long address;
    unsigned long room_bytes;
  };

  Room* rooms;
  const int* stop;
  Function* question;  // if it is not null, the kernel fills it in if it can, and runs no group
  unsigned room_count;
  unsigned groups;
  unsigned first, end;  // this launch's share of them. A work-group may stand in for several.
};

}  // namespace anygemm
