// Matrix products for the recurrence: the right factor is packed once and used for many steps.
#ifndef OVL_GEMM_PRODUCT_H_
#define OVL_GEMM_PRODUCT_H_

#include "ovl/gemm/tile.h"

namespace ovl::recurrence {
namespace {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range part(int64_t k, int64_t parts) const {
    return {begin + size() * k / parts, begin + size() * (k + 1) / parts};
  }
};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Rows that come in evenly spaced runs, such as some of the batch at each of several steps.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride;
  int64_t run_length = int64_t{1} << 62;
  int64_t run_stride = 0;

  T* row(int64_t r) const {
    return r < run_length ? data + r * row_stride
                          : data + r / run_length * run_stride + r % run_length * row_stride;
  }
  Matrix from_column(int64_t j) const { return {data + j, row_stride, run_length, run_stride}; }
  operator Matrix<const T>() const { return {data, row_stride, run_length, run_stride}; }
};

using gemm::kLanesOf;
using gemm::kPanelVectors;
using gemm::kTileRows;
template <class T>
constexpr int kPanelColumns = kPanelVectors * kLanesOf<T>;

// A matrix cut into panels of columns. Each panel is contiguous, and padded with zeros.
template <class T>
struct Packed {
  T* data;
  int64_t depth, columns;

  static int64_t elements(int64_t depth, int64_t columns) {
    return depth * divide_up(columns, kPanelColumns<T>) * kPanelColumns<T>;
  }
  Range panels() const { return {0, divide_up(columns, kPanelColumns<T>)}; }
  T* panel(int64_t p) const { return data + p * depth * kPanelColumns<T>; }
  Range columns_of(Range panels) const {
    return {minimum(panels.begin * kPanelColumns<T>, columns),
            minimum(panels.end * kPanelColumns<T>, columns)};
  }

  // Also adds the rows to `column_sums`, unless that is null.
  void pack(Matrix<const T> source, Range panels, T* column_sums = nullptr) const {
    constexpr int N = kPanelColumns<T>;
    constexpr int64_t kRows = 8;  // read side by side, so that whole cache lines are written
    for (int64_t first = 0; first < depth; first += kRows) {
      const int64_t count = minimum(kRows, depth - first);
      const T* rows[kRows];
      for (int64_t k = 0; k < count; ++k) rows[k] = source.row(first + k);
      for (int64_t p = panels.begin; p < panels.end; ++p) {
        const auto copy = [&](auto active) __attribute__((always_inline)) {
          auto sums = splat<N>(T(0));
          for (int64_t k = 0; k < count; ++k) {
            const auto row = load<N>(rows[k] + p * N, active);
            store(panel(p) + (first + k) * N, row, All{});
            sums = sums + row;
          }
          if (column_sums != nullptr) add_to(column_sums + p * N, sums, active);
        };
        const int64_t width = columns - p * N;
        width >= N ? copy(All{}) : copy(first_lanes<Mask<sizeof(T), N>>(width));
      }
    }
  }

  // From the dense transpose of this matrix.
  void pack_transposed(const T* source, Range panels) const {
    constexpr int N = kPanelColumns<T>;
    for (int64_t p = panels.begin; p < panels.end; ++p) {
      const T* const first = source + p * N * depth;
      const int64_t width = columns - p * N;
      for (int64_t k = 0; k < depth; ++k) {
        T* const row = panel(p) + k * N;
        if (width >= N) {
          store(row, load_strided<N>(first + k, depth, All{}), All{});
        } else {
          for (int j = 0; j < N; ++j) row[j] = j < width ? first[j * depth + k] : 0;
        }
      }
    }
  }
};

// target[j * pitch + r] = row(r)[j], for these rows.
template <class T, class Row>
void transpose(T* target, int64_t pitch, Range rows, int64_t columns, Row row) {
  constexpr int N = kLanesOf<T>;
  int64_t r = rows.begin;
  for (; r + N <= rows.end; r += N) {
    const T* sources[N];
    for (int k = 0; k < N; ++k) sources[k] = row(r + k);
    for (int64_t j = 0; j < columns; ++j) {
      const auto column = internal::assemble<T, N>([&](int k) { return sources[k][j]; });
      store(target + j * pitch + r, column, All{});
    }
  }
  for (; r < rows.end; ++r) {
    const T* const source = row(r);
    for (int64_t j = 0; j < columns; ++j) target[j * pitch + r] = source[j];
  }
}

// What a product is added to.
template <class T>
struct Addend {
  bool is_result;  // what the result holds already, or else
  const T* bias;   // this in every row, or zeros if it is null
};

template <class T>
struct Tile {
  const T* const* left;  // the rows
  T* const* result;
  int64_t first, depth;  // the stretch of the inner dimension
  const T* right;
  int64_t panel_stride;
  int64_t column, columns_left;
  Addend<T> addend;
  const char* ahead;  // what a later tile will read is fetched a little at each step
  int64_t ahead_step;
};

template <class T>
__attribute__((noinline)) void finish_edge(const Tile<T>& tile, const T* sums, int rows, int width) {
  for (int r = 0; r < rows; ++r) {
    T* const result = tile.result[r] + tile.column;
    const T* const bias = tile.addend.bias ? tile.addend.bias + tile.column : nullptr;
    const T* const addend = tile.addend.is_result ? result : bias;
    for (int64_t j = 0; j < tile.columns_left; ++j) {
      result[j] = sums[r * width + j] + (addend ? addend[j] : 0);
    }
  }
}

template <int Rows, int Panels, class T>
__attribute__((noinline)) void multiply_tile(const Tile<T>& tile) {
  constexpr int kLanes = kLanesOf<T>, kVectors = Panels * kPanelVectors;
  using V = Vec<T, kLanes>;
  const T* left[Rows];
  V sums[Rows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    left[r] = tile.left[r] + tile.first;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat<kLanes>(T(0));
      if (v * kVectorBytes % 64 == 0) __builtin_prefetch(tile.result[r] + tile.column + v * kLanes);
    }
  }
  const T* const right = tile.right;
  const char* const ahead = tile.ahead;
  const int64_t panel_stride = tile.panel_stride, ahead_step = tile.ahead_step;
  gemm::run_tile(
      sums, tile.depth,
      [&](int64_t k, int r) __attribute__((always_inline)) { return splat<kLanes>(left[r][k]); },
      [&](int64_t k, int v) __attribute__((always_inline)) {
        if (Panels == 1 && v == 0) __builtin_prefetch(ahead + k * ahead_step);
        const T* const row = right + k * kPanelColumns<T> + v / kPanelVectors * panel_stride;
        return load<kLanes>(row + v % kPanelVectors * kLanes, All{});
      },
      [](V sum, V a, V b, int, int) __attribute__((always_inline)) {
        return gemm::multiply_add(a, b, sum);
      });
  const bool is_edge = tile.columns_left < kVectors * kLanes;
  const bool adds = !is_edge && (tile.addend.is_result || tile.addend.bias != nullptr);
  T spare[Rows * kVectors * kLanes];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    T* const result = is_edge ? spare + r * kVectors * kLanes : tile.result[r] + tile.column;
    if (adds) {
      const T* const addend = tile.addend.is_result ? result : tile.addend.bias + tile.column;
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = sums[r][v] + load<kLanes>(addend + v * kLanes, All{});
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) store(result + v * kLanes, sums[r][v], All{});
  }
  if (is_edge) finish_edge(tile, spare, Rows, kVectors * kLanes);
}

// Runs the rows over as many of the panels left as suits them, and gives that number. Few rows
// take several panels at once, to have enough independent sums.
template <class T>
int multiply_rows(Tile<T> tile, int64_t rows, int64_t panels_left) {
  constexpr int kWide = 8 / kPanelVectors, kHalf = kWide / 2;
  if (rows == 1 && panels_left >= kWide) return multiply_tile<1, kWide>(tile), kWide;
  if (rows == 2 && panels_left >= kHalf) return multiply_tile<2, kHalf>(tile), kHalf;
  static constexpr void (*kByRows[])(const Tile<T>&) = {
      multiply_tile<1, 1, T>, multiply_tile<2, 1, T>, multiply_tile<3, 1, T>,
      multiply_tile<4, 1, T>, multiply_tile<5, 1, T>, multiply_tile<6, 1, T>};
  const int tiles = (int(rows) + kTileRows - 1) / kTileRows;
  const int each = int(rows) / tiles, with_one_more = int(rows) % tiles;
  tile.ahead_step = (int(sizeof(T)) * kPanelColumns<T> + tiles - 1) / tiles;
  for (int k = 0; k < tiles; ++k) {
    const int count = each + (k < with_one_more);
    kByRows[count - 1](tile);
    tile.left += count;
    tile.result += count;
    tile.ahead += tile.ahead_step * tile.depth;
  }
  return 1;
}

// result = addend + left * right, in these rows and in the columns of these panels.
template <class T>
__attribute__((noinline)) void multiply(Matrix<const T> left, Range rows, Packed<T> right,
                                        Range panels, Matrix<T> result, Addend<T> addend) {
  // A stretch of one panel stays in the first cache, and a block of rows in the second.
  constexpr int64_t kMaxRows = 16 * kTileRows;
  constexpr int64_t kMaxDepth = (kVectorBytes == 64 ? 32768 : 16384) / kVectorBytes / kPanelVectors;
  const int64_t blocks = divide_up(rows.size(), kMaxRows);
  const int64_t stretches = maximum(divide_up(right.depth, kMaxDepth), int64_t{1});
  for (int64_t b = 0; b < blocks; ++b) {
    const Range block = rows.part(b, blocks);
    const T* left_rows[kMaxRows];
    T* result_rows[kMaxRows];
    for (int64_t r = 0; r < block.size(); ++r) {
      left_rows[r] = left.row(block.begin + r);
      result_rows[r] = result.row(block.begin + r);
    }
    for (int64_t s = 0; s < stretches; ++s) {
      const Range stretch = Range{0, right.depth}.part(s, stretches);
      const int64_t panel_stride = right.depth * kPanelColumns<T>;
      for (int64_t p = panels.begin; p < panels.end;) {
        const T* const piece = right.panel(p) + stretch.begin * kPanelColumns<T>;
        const int64_t column = p * kPanelColumns<T>;
        const Tile<T> tile = {left_rows,
                              result_rows,
                              stretch.begin,
                              stretch.size(),
                              piece,
                              panel_stride,
                              column,
                              right.columns - column,
                              s == 0 ? addend : Addend<T>{true, nullptr},
                              reinterpret_cast<const char*>(piece + panel_stride),
                              0};
        p += multiply_rows(tile, block.size(), panels.end - p);
      }
    }
  }
}

// Up to this many rows do not pay for packing the right factor.
constexpr int64_t kFewRows = 12;

// Adds `Terms` rows of `right`, from `first` on, each times its element of a row of `left`.
template <int Terms, class T>
void add_terms(Matrix<const T> left, Range rows, Matrix<const T> right, int64_t first,
               Range columns, Matrix<T> result) {
  constexpr int N = kLanesOf<T>;
  const T* const terms = right.row(first);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    T* const sums = result.row(r);
    Vec<T, N> factors[Terms];
#pragma GCC unroll 8
    for (int k = 0; k < Terms; ++k) factors[k] = splat<N>(left.row(r)[first + k]);
    const auto step = [&](int64_t j, auto active) __attribute__((always_inline)) {
      auto sum = load<N>(sums + j, active);
#pragma GCC unroll 8
      for (int k = 0; k < Terms; ++k) {
        const auto term = load<N>(terms + k * right.row_stride + j, active);
        sum = gemm::multiply_add(factors[k], term, sum);
      }
      store(sums + j, sum, active);
    };
    int64_t j = columns.begin;
    for (; j + N <= columns.end; j += N) step(j, All{});
    if (j < columns.end) step(j, first_lanes<Mask<sizeof(T), N>>(columns.end - j));
  }
}

template <class T>
void multiply_few_rows(Matrix<const T> left, Range rows, Matrix<const T> right, int64_t depth,
                       Range columns, Matrix<T> result, Addend<T> addend) {
  constexpr int kTerms = 8;
  for (int64_t r = rows.begin; r < rows.end && !addend.is_result; ++r) {
    T* const sums = result.row(r);
    for (int64_t j = columns.begin; j < columns.end; ++j) sums[j] = addend.bias ? addend.bias[j] : 0;
  }
  // Several rows share a piece of the right factor while it is in the first cache.
  const int64_t piece = rows.size() == 1 ? columns.size() : 2048 / sizeof(T);
  for (int64_t k = 0; k < depth; k += k + kTerms <= depth ? kTerms : 1) {
    const auto add = k + kTerms <= depth ? add_terms<kTerms, T> : add_terms<1, T>;
    for (int64_t j = columns.begin; j < columns.end; j += piece) {
      add(left, rows, right, k, {j, minimum(j + piece, columns.end)}, result);
    }
  }
}

constexpr int64_t kBlockDepth = 128, kBlockColumns = 384;

// As `multiply`, for a right factor that is read just once. Unless the rows are few, it is packed a
// block at a time into `room`, which stays in the second cache.
template <class T>
__attribute__((noinline)) void multiply_unpacked(Matrix<const T> left, Range rows,
                                                 Matrix<const T> right, int64_t depth,
                                                 Range columns, Matrix<T> result, Addend<T> addend,
                                                 T* room) {
  if (rows.size() <= kFewRows || depth == 0) {
    return multiply_few_rows(left, rows, right, depth, columns, result, addend);
  }
  for (int64_t j = columns.begin; j < columns.end; j += kBlockColumns) {
    for (int64_t k = 0; k < depth; k += kBlockDepth) {
      const Packed<T> block = {room, minimum(kBlockDepth, depth - k),
                               minimum(kBlockColumns, columns.end - j)};
      block.pack({right.row(k) + j, right.row_stride}, block.panels());
      const Addend<T> own = {addend.is_result || k > 0, addend.bias ? addend.bias + j : nullptr};
      multiply(left.from_column(k), rows, block, block.panels(), result.from_column(j), own);
    }
  }
}

}  // namespace
}  // namespace ovl::recurrence

#endif  // OVL_GEMM_PRODUCT_H_
