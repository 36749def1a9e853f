// The constants of cost.cpp. `python -m benchmarks.fit` rewrites the numbers, and needs each to be
// positive and on a line of this form. They are fitted together, for the order that they give the
// plans, so none is exact by itself. Times are microseconds, and rates bytes per microsecond.
#pragma once

namespace gk::plan::cost {

// The start of a call. It is late if it cannot begin beside its predecessor.
inline constexpr double kStartTime = 2.5;
inline constexpr double kStartPerStageByte = 6.93e-06;
inline constexpr double kUsualLateStart = 1.17;
inline constexpr double kSwappedLateStart = 1.3;
inline constexpr double kUsualPerFurtherBlock = 0.455;
inline constexpr double kSwappedPerFurtherBlock = 0.0698;
inline constexpr double kPairedStart = 0.662;
inline constexpr double kSwappedRereadStart = 0.5;

// One part of one stage. A column is one of wgmma's N.
inline constexpr double kTensorTime = 0.00975;
inline constexpr double kTensorPerColumn = 0.00103;
inline constexpr double kOverlappedPartTime = 0.0833;
inline constexpr double kOverlappedPerColumn = 0.00154;
inline constexpr double kSerialPartTime = 0.0652;
inline constexpr double kSerialPerColumn = 0.00177;
inline constexpr double kSwappedPerWarpgroup = 0.0224;
inline constexpr double kSwappedPerColumn = 0.000451;
inline constexpr double kPerColumnScale = 0.0015;
inline constexpr double kPerBlockScale = 0.00935;

// Loads. Many SMs ask for the smaller operand at once, and their requests merge on the way to L2.
inline constexpr double kLoadLatency = 1.5;
inline constexpr double kSmRate = 9.82e+04;
inline constexpr double kUsualColdSmRate = 8.39e+04;
inline constexpr double kSwappedColdSmRate = 6.74e+04;
inline constexpr double kL2RateOfLarger = 7.11e+06;
inline constexpr double kL2RateOfSmaller = 2.61e+07;
inline constexpr double kL2EnergyShare = 0.049;
inline constexpr double kUsableMemoryShare = 0.895;
inline constexpr double kRereadShare = 0.482;
inline constexpr double kUnevenness = 0.225;

// The share of the prefetched bytes' time that is saved, and the most time that counts.
inline constexpr double kUsualPrefetchGain = 0.683;
inline constexpr double kSwappedPrefetchGain = 0.206;
inline constexpr double kLongestPrefetch = 3;

// Factors on the main loop.
inline constexpr double kGroupedPairFactor = 0.944;
inline constexpr double kWideFactor = 0.97;
inline constexpr double kWideFewRowsFactor = 1.03;
inline constexpr double kClaimedFactor = 0.8;
inline constexpr double kGroupedWideTileLoss = 0.25;
inline constexpr double kUpTo16RowsFactor = 1.25;
inline constexpr double kUpTo32RowsFactor = 1.04;
inline constexpr double kWideGatedFactor = 1.03;
inline constexpr double kNarrowPairFactor = 1.15;
inline constexpr double kTallPairFactor = 1.02;

// A block's last tile, and the exchange of sums where K is split.
inline constexpr double kUsualStorePerResult = 0.000142;
inline constexpr double kSwappedStorePerResult = 0.000174;
inline constexpr double kExchangeTime = 0.146;
inline constexpr double kExchangePerResult = 0.000174;
inline constexpr double kUsualPerSplit = 0.0791;
inline constexpr double kSwappedPerSplit = 0.0637;
inline constexpr double kExchangePerWarpgroup = 0.5;

// From one tile to the next.
inline constexpr double kTurnoverTime = 0.0941;
inline constexpr double kParcelTurnoverTime = 0.294;
inline constexpr double kTurnoverPerResult = 4.01e-05;
inline constexpr double kGatePerResult = 8.77e-05;

// For wide.cpp, whose estimates are also close to real times. First one stage,
inline constexpr double kWideTensorPerColumn = 0.00118;
inline constexpr double kWideOverlappedPart = 0.0703;
inline constexpr double kWideOverlappedPerColumn = 0.000632;
inline constexpr double kWideSerialPart = 0.0464;
inline constexpr double kWideSerialPerColumn = 0.000924;
inline constexpr double kWideSmRate = 1.47e+05;
inline constexpr double kWideSharedMemoryRate = 1.82e+05;
inline constexpr double kWidePerScale = 0.00547;

// then tiles and waves that are not full,
inline constexpr double kHalfTileGain = 0.509;
inline constexpr double kIdleWarpgroupGain = 0.323;
inline constexpr double kUnclaimedGainShare = 0.47;
inline constexpr double kEmptyWaveGain = 0.128;
inline constexpr double kClaimedTail = 1.05;

// memory,
inline constexpr double kWideMemoryShare = 0.964;
inline constexpr double kWideColdSmRate = 9.5e+04;
inline constexpr double kWideRereadShare = 0.182;
inline constexpr double kWideL2EnergyRate = 3.9e+07;
inline constexpr double kTimeToPowerLimit = 100;

// and what comes before, between and after the tiles.
inline constexpr double kWideStart = 3.38;
inline constexpr double kWidePairedStart = 1.31;
inline constexpr double kWideTurnover = 1.1;
inline constexpr double kWidePerResult = 1.12e-05;
inline constexpr double kWideGatePerResult = 0.000101;
inline constexpr double kWideLastPerResult = 3.69e-05;
inline constexpr double kWideExchangePerResult = 9.51e-05;
inline constexpr double kWidePerSplit = 0.283;

}  // namespace gk::plan::cost
