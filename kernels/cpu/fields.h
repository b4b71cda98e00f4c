#pragma once

#include <array>

#include "plan.h"

namespace edgespec {

// The width of the value that each buffer holds so far.
using BufferWidths = std::array<int, 64>;

// Hands out a record's slots in the order of the operator's fields. Each is checked against the
// weights or the buffers, and the plan's sizes grow to hold it.
class Fields {
 public:
  Fields(const EsOperator& record, Plan& plan, BufferWidths& widths)
      : record_(record), plan_(plan), widths_(widths) {}

  int integer();
  float real();

  EsValue value();
  // Its buffer is ES_ABSENT if there is none.
  EsValue optional_value(int width);
  // Comes last, since it may take the buffer of a value that was read.
  EsValue output(int width);

  // The first of a stack of `count`.
  Weight matrix(int count = 1);
  Weight matrix_that_may_alternate() { return packed(1); }
  const float* vector(int length);
  const float* optional_vector(int length);

 private:
  Weight packed(int count);
  int& width_in(int buffer);
  EsValue held(EsValue value);
  const float* floats(const EsVector& vector, int length) const;
  const uint8_t* span(int64_t offset, int64_t bytes) const;

  const EsOperator& record_;
  Plan& plan_;
  BufferWidths& widths_;
  size_t values_ = 0, matrices_ = 0, vectors_ = 0, integers_ = 0, floats_ = 0;
};

}  // namespace edgespec
