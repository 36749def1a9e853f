// The catalog is dealt out to a few source files, which compile in parallel.
#pragma once

namespace gk::hopper {

inline constexpr int kShards = 4;

const void* kernel_of_shard_0(int index);
const void* kernel_of_shard_1(int index);
const void* kernel_of_shard_2(int index);
const void* kernel_of_shard_3(int index);

inline const void* kernel_of(int index) {
  constexpr decltype(&kernel_of_shard_0) kFinders[kShards] = {kernel_of_shard_0, kernel_of_shard_1,
                                                              kernel_of_shard_2, kernel_of_shard_3};
  return kFinders[index % kShards](index);
}

}  // namespace gk::hopper
