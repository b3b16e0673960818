// A work-item's view of its work-group. The native half fills one in for each work-item that it runs.
#pragma once

namespace anygemm {

struct Group {
  unsigned group, groups, number;
  void* shared;
  void (*wait)(void*);
  void* waited_at;
  const int* stop;

  unsigned id() const { return group; }
  unsigned count() const { return groups; }
  unsigned item() const { return number; }
  void* memory() const { return shared; }
  void barrier() const { wait(waited_at); }
  void await_inputs() const {}  // a kernel starts only when the one before it has ended
  bool stopped() const { return __atomic_load_n(stop, __ATOMIC_RELAXED); }
};

}  // namespace anygemm
