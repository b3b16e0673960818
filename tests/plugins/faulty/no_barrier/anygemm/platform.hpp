#pragma once

#define Group SoundGroup
#include_next <anygemm/platform.hpp>
#undef Group

namespace anygemm {

struct Group : SoundGroup {
  void barrier() const {}
};

}  // namespace anygemm
