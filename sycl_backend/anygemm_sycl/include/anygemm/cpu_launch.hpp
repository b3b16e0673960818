// What the native half gives a kernel on a CPU, after its parameters.
#pragma once

namespace anygemm {

// It is aligned as the widest parameter is, so that no padding follows it.
struct alignas(16) CpuLaunch {
  // The runtime runs groups on whichever thread waits for them, and that thread's stack may be small. So
  // large stages lie in rooms on the heap, one for each group that is running.
  struct Room {
    static constexpr unsigned kBytes = 8 << 20;

    alignas(128) int taken;
    alignas(128) char bytes[kBytes];
  };

  // What a kernel says of itself, if any thread can call its machine code.
  struct Answer {
    unsigned long address, room_bytes;
  };

  Room* rooms;
  const int* stop;
  Answer* question;  // if it is not null, the kernel runs no group
  unsigned room_count;
  unsigned groups;
  unsigned first, end, step;  // this launch's share of them. A work-group may stand in for several.
};

}  // namespace anygemm
