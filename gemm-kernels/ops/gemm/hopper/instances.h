#pragma once

namespace gk::hopper {

// The kernel of `Shard::kInstances[index]`. Each shard_*.cu instantiates this for one shard.
template <class Shard>
const void* kernel_in(int index);

}  // namespace gk::hopper
