#include "fields.h"

#include <algorithm>

#include "status.h"

namespace edgespec {
namespace {

constexpr int kMaxWidth = 1 << 24;

template <class Entry, size_t kSize>
const Entry& next(const Entry (&entries)[kSize], size_t& taken) {
  require(taken < kSize, "an operator has more fields than a record holds");
  return entries[taken++];
}

}  // namespace

int Fields::integer() { return next(record_.integers, integers_); }

float Fields::real() { return next(record_.floats, floats_); }

EsValue Fields::value() { return held(next(record_.values, values_)); }

EsValue Fields::optional_value(int width) {
  const EsValue value = next(record_.values, values_);
  if (value.buffer == ES_ABSENT) return value;
  require(value.width == width, "a value does not fit its operator");
  return held(value);
}

EsValue Fields::output(int width) {
  const EsValue value = record_.output;
  require(value.width == width && width >= 1 && width <= kMaxWidth,
          "an output does not fit its operator");
  width_in(value.buffer) = width;
  plan_.buffers = std::max(plan_.buffers, value.buffer + 1);
  plan_.row_stride = std::max(plan_.row_stride, stride_for(width));
  return value;
}

Weight Fields::matrix(int count) {
  const Weight weight = packed(count);
  require(!weight.alternates, "a matrix is not packed for its operator");
  return weight;
}

Weight Fields::packed(int count) {
  const EsMatrix& m = next(record_.matrices, matrices_);
  const int group = m.group_size;
  require(m.bits == 4 || m.bits == 8 ? group == 32 || group == 64 || group == 128
                                     : (m.bits == 16 || m.bits == 32) && group == kBlock,
          "a matrix has an unknown format");
  require(m.layout == 0 || m.layout == ES_CPU_ALTERNATING, "a matrix has an unknown layout");
  const int halves = m.layout == ES_CPU_ALTERNATING ? 2 : 1;
  require(m.inputs >= 1 && m.inputs <= kMaxWidth && m.outputs >= 1 && m.outputs <= kMaxWidth &&
              m.outputs % halves == 0 && m.count == count && count >= 1,
          "a matrix has an impossible shape");
  const int panels = count_of(m.outputs / halves, kLanes) * halves;
  const Matrix matrix{span(m.offset, m.bytes), m.bits, group, m.inputs, panels};
  require(static_cast<size_t>(m.bytes) == matrix.bytes(), "a matrix does not have its size");
  const Bytes all = m.offset >= ES_BORROWED ? plan_.borrowed : plan_.weights;
  const int64_t room = all.size - (matrix.data - all.data) - m.bytes;
  require(m.stride >= 0 && m.stride % 4 == 0 && m.stride <= room / std::max(count - 1, 1),
          "a matrix of a stack lies outside the weights");

  const size_t block_bytes = m.bits <= 8 ? sizeof(QuantisedBlock) : sizeof(FloatBlock);
  plan_.activation_row_bytes = std::max(plan_.activation_row_bytes, matrix.blocks() * block_bytes);
  return {matrix, m.outputs, m.stride, halves == 2};
}

const float* Fields::vector(int length) { return floats(next(record_.vectors, vectors_), length); }

const float* Fields::optional_vector(int length) {
  const EsVector& vector = next(record_.vectors, vectors_);
  return vector.offset == ES_ABSENT ? nullptr : floats(vector, length);
}

int& Fields::width_in(int buffer) {
  require(buffer >= 0 && buffer < static_cast<int>(widths_.size()),
          "an operator names a buffer that does not exist");
  return widths_[buffer];
}

EsValue Fields::held(EsValue value) {
  require(value.width >= 1 && value.width == width_in(value.buffer),
          "a buffer does not hold the value that is read from it");
  return value;
}

const float* Fields::floats(const EsVector& vector, int length) const {
  require(vector.bytes == int64_t{sizeof(float)} * length, "a vector does not fit its operator");
  return reinterpret_cast<const float*>(span(vector.offset, vector.bytes));
}

const uint8_t* Fields::span(int64_t offset, int64_t bytes) const {
  const Bytes all = offset >= ES_BORROWED ? plan_.borrowed : plan_.weights;
  if (offset >= ES_BORROWED) offset -= ES_BORROWED;
  require(offset >= 0 && offset % 4 == 0 && bytes >= 0 && bytes <= all.size &&
              offset <= all.size - bytes,
          "a tensor lies outside the weights");
  return all.data + offset;
}

}  // namespace edgespec
