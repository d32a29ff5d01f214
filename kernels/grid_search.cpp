// Choosing each group's scale and zero point. `search` in lib/torchstow/quant/rounding.py is the reference,
// and explains the method. This file is compiled without fused multiply-adds, so that all CPUs agree.
#include <cfloat>
#include <cmath>
#include <cstring>

#include "tasks.h"

namespace stow {
namespace {

constexpr int kLanes = 8;

struct Grid {
  float scale, zero;
};

// To the nearest whole number, ties to even, for magnitudes below 2^22. Unlike rintf, it vectorises anywhere.
inline float nearest(float x) { return (x + 12582912.0f) - 12582912.0f; }

inline float clamp(float x, float low, float high) { return std::min(std::max(x, low), high); }

// One group at a time, in buffers that are filled up with zeros to whole lanes. Zeros never count.
class Search {
 public:
  Search(const Rounding& how, int64_t width)
      : how_(how),
        low_(-float(1 << (how.bits - 1))),
        high_(-low_ - 1),
        width_(width),
        unit_((width + kLanes - 1) / kLanes * kLanes),
        importance_(unit_.size()) {}

  Grid best_for(const void* group) {
    std::memcpy(unit_.data(), group, sizeof(float) * width_);
    const float peak = normalise();
    const float implied = how_.bits == 1 ? -0.5f : 0.0f;
    best_ = {0, implied};
    gain_ = 0;
    if (how_.zero_point) {
      for (const double spare : {0.0, -0.5, 0.4, 0.8}) {
        const float scale = std::max(most_ - least_, FLT_MIN) / float(high_ - low_ + spare);
        consider({scale, nearest(clamp((low_ + high_ - (most_ + least_) / scale) / 2, low_, high_))});
      }
    } else if (how_.bits == 1) {
      consider({1, implied});
    } else if (how_.positive_scales) {
      for (const double spare : {0.0, -0.5, 0.4, 0.8}) {
        consider({std::max(most_ / float(high_ + spare), least_ / float(low_ - spare)), implied});
      }
    } else {
      const float extreme = most_ > -least_ ? most_ : least_;
      for (const float code : {low_, low_ + 0.5f, low_ + 1, float(low_ - 0.4), high_}) {
        consider({extreme / code, implied});
      }
    }
    return {best_.scale * peak, best_.zero};
  }

 private:
  // Divides the group by its largest magnitude, which it returns.
  float normalise() {
    float least = 0, most = 0;
    for (const float x : unit_) least = std::min(least, x), most = std::max(most, x);
    const float peak = std::max({most, -least, FLT_MIN});
    least_ = least / peak, most_ = most / peak;
    const bool squares = how_.bits > 2;
    for (size_t k = 0; k < unit_.size(); ++k) {
      const float x = unit_[k] /= peak;
      importance_[k] = squares ? x * x : float(x != 0);
    }
    return peak;
  }

  void consider(Grid grid) {
    const float divisor = grid.scale == 0 ? 1 : grid.scale, low = low_, high = high_;
    float overlaps[kLanes] = {}, norms[kLanes] = {}, overlap = 0, norm = 0;
    for (size_t first = 0; first < unit_.size(); first += kLanes) {
      const float *unit = &unit_[first], *importance = &importance_[first];
#pragma omp simd
      for (int k = 0; k < kLanes; ++k) {
        const float step = nearest(clamp(unit[k] / divisor + grid.zero, low, high)) - grid.zero;
        overlaps[k] += step * (importance[k] * unit[k]);
        norms[k] += step * step * importance[k];
      }
    }
    for (int k = 0; k < kLanes; ++k) overlap += overlaps[k], norm += norms[k];
    const float scale = overlap / std::max(norm, FLT_MIN), gain = scale * overlap;
    if (gain > gain_ * float(1 + 1e-6)) best_ = {scale, grid.zero}, gain_ = gain;
  }

  const Rounding how_;
  const float low_, high_;  // the least and the greatest code
  const int64_t width_;
  std::vector<float> unit_, importance_;
  float least_ = 0, most_ = 0, gain_ = 0;
  Grid best_ = {};
};

}  // namespace

void search_grids(const Array& groups, const Rounding& how, float* out, const Pool& pool) {
  const int64_t count = groups.shape[0] * groups.shape[1], width = groups.shape[2];
  if (count == 0) return;
  const int64_t workers = workers_for(pool, double(count) * double(width), 1 << 13);
  run_tasks(pool, workers, workers, [&](int64_t task, int64_t) {
    Search search(how, width);
    for (int64_t i = count * task / workers; i < count * (task + 1) / workers; ++i) {
      const Grid grid = search.best_for(static_cast<const char*>(groups.data) + sizeof(float) * i * width);
      out[2 * i] = grid.scale, out[2 * i + 1] = grid.zero;
    }
  });
}

}  // namespace stow
