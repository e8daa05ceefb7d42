// A Product as one variant of the Hopper kernel sees it. Constants hide the fields whose values the variant implies,
// which shortens the code that a launch must fetch before its first load.
#pragma once
#include "output.cuh"

// Two stand-ins for a Divisor. The second is larger than all that it divides.
template <int Value>
struct Fixed {
  static constexpr int value = Value;
};
struct Endless {};

template <int Value>
DEVICE Division divide(int n, Fixed<Value>) {
  return {int(u32(n) / Value), int(u32(n) % Value)};
}
DEVICE Division divide(int n, Endless) { return {0, n}; }

struct OnePanel : Product {
  static constexpr int last_panel = 0;
  static constexpr Endless panel_tiles = {};
};

struct Unsplit : OnePanel {
  static constexpr int splits = 1;
  static constexpr Endless tiles = {};
};

struct Linear : Unsplit {
  static constexpr int cell_width = 64, cell_height = 1, cell_patch_bits = 0, patch_width_bits = 6, in_runs = 0;
  static constexpr int stride = 1, pad_top = 0, pad_left = 0, phase_bits = 0;
  static constexpr Fixed<1> taps = {}, window_width = {};
  static constexpr Endless run_width = {};
};

template <int Rows, typename Base>
struct Haloed : Base {
  static constexpr int cell_width = 16, cell_height = Rows / 16, cell_patch_bits = Rows / 128, patch_width_bits = 3;
  static constexpr int stride = 1, in_runs = 0;
  static constexpr Endless run_width = {};
};

template <int Rows, Form F, int BuiltFor>
DEVICE auto implied_by() {
  constexpr bool kHaloed = F != Form::gathered;
  if constexpr (BuiltFor & kPartials) {  // as kAnyFeature has too
    if constexpr (kHaloed)
      return Haloed<Rows, OnePanel>();
    else
      return OnePanel();
  } else if constexpr (kHaloed) {
    return Haloed<Rows, Unsplit>();
  } else if constexpr (BuiltFor & kChannelMoments) {
    return Unsplit();
  } else {
    return Linear();  // plan/features.py gives the other sets to no other layer
  }
}

template <int Rows, Form F, int BuiltFor>
struct Variant : decltype(implied_by<Rows, F, BuiltFor>()) {
  static constexpr int kFeatures = BuiltFor;
};
