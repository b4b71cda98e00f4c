#include "text_index.h"

namespace edgespec {
namespace {

// A chain links the places after the same `order` tokens, and reports matches below `limit`.
struct Chain {
  int order, limit, most_visits;
};
constexpr Chain kChainRules[] = {{4, Context::kLength + 1, 12}, {2, 4, 16}, {1, 2, 12}};

}  // namespace

TextIndex::TextIndex()
    : ring_(kCapacity, Place{Context::kNothing, false, {}}), heads_(kChains * kHeads) {}

void TextIndex::begin_request() {
  ring_[size_++ % kCapacity] = {Context::kNothing, false, {}};
  request_start_ = size_;
  end_ = {};
}

void TextIndex::append(int32_t token, bool is_answer) {
  Place& place = ring_[size_ % kCapacity] = {token, is_answer, {}};
  for (int chain = 0; chain < kChains; ++chain) {
    int64_t& head = heads_[chain * kHeads + end_.hash(kChainRules[chain].order) % kHeads];
    if (size_ - head < kCapacity) place.back[chain] = static_cast<uint32_t>(size_ - head);
    head = size_;
  }
  ++size_;
  end_ = end_.after(token);
}

void TextIndex::find(const Context& context, std::vector<Match>& matches) const {
  matches.clear();
  const int64_t oldest = size_ - kCapacity + Context::kLength;
  for (int chain = 0; chain < kChains; ++chain) {
    const Chain rule = kChainRules[chain];
    int64_t position = heads_[chain * kHeads + context.hash(rule.order) % kHeads];
    for (int visit = 0; visit < rule.most_visits && position >= oldest; ++visit) {
      const Place& place = ring_[position % kCapacity];
      int length = 0;
      while (length < Context::kLength && context.tokens[length] != Context::kNothing &&
             context.tokens[length] == token_at(position - 1 - length)) {
        ++length;
      }
      if (length >= rule.order && length < rule.limit) {
        const int source = 2 * (position < request_start_) + !place.is_answer;
        matches.push_back({place.token, length, static_cast<Source>(source)});
      }
      if (!place.back[chain]) break;
      position -= place.back[chain];
    }
  }
}

}  // namespace edgespec
