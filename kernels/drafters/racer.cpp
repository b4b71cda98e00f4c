// RACER (Zhang et al., Findings of ACL 2026): a retrieval tree from an n-gram automaton, filled up
// with a tree of the target's own earlier predictions.
#include <algorithm>
#include <queue>
#include <tuple>
#include <vector>

#include "draft_tree.h"
#include "ngram_trie.h"
#include "status.h"

namespace edgespec {
namespace {

constexpr int kShortestBorder = 2;
constexpr int32_t kUnseen = -1;

class Racer {
 public:
  Racer(int vocab_size, int ngram, int max_nodes)
      : vocab_size_(vocab_size),
        ngram_(ngram),
        trie_(max_nodes),
        successors_(static_cast<size_t>(vocab_size) * ES_TOP_K, kUnseen) {}

  void begin(const int32_t* prompt, int count) {
    check_ids(prompt, count);
    window_.clear();
    for (int i = 0; i < count; ++i) index(prompt[i]);
    trie_.build_failure_links();
    state_ = {};
    for (int32_t token : window_) state_ = trie_.advance(state_, token);
  }

  void extend(const int32_t* tokens, int count) {
    check_ids(tokens, count);
    for (int i = 0; i < count; ++i) {
      state_ = trie_.advance(state_, tokens[i]);
      index(tokens[i]);
    }
  }

  void observe(const int32_t* tokens, const int32_t* top_ids, int count) {
    check_ids(tokens, count);
    check_ids(top_ids, count * ES_TOP_K);
    for (int row = 0; row < count; ++row) {
      std::copy_n(top_ids + row * ES_TOP_K, ES_TOP_K, successors(tokens[row]));
    }
  }

  DraftTree draft(int budget) {
    require(!window_.empty(), "a draft needs a history");
    require(budget >= 1 && budget <= ES_MAX_TREE_ROWS, "a tree has 1 to 64 rows");
    DraftTree tree(window_.back(), budget);
    add_retrieval_tree(tree);
    add_logits_tree(tree);
    return tree;
  }

 private:
  void check_ids(const int32_t* ids, int count) const {
    for (int i = 0; i < count; ++i) {
      require(ids[i] >= 0 && ids[i] < vocab_size_, "a token id is outside the vocabulary");
    }
  }

  int32_t* successors(int32_t token) { return &successors_[static_cast<size_t>(token) * ES_TOP_K]; }

  void index(int32_t token) {
    if (window_.size() == ngram_) window_.erase(window_.begin());
    window_.push_back(token);
    if (window_.size() == ngram_) trie_.insert(window_.data(), static_cast<int>(ngram_));
  }

  // No child has more visits than its parent, so best-first search finds the most visited nodes.
  void add_retrieval_tree(DraftTree& tree) const {
    constexpr int kBorder = -1;
    // Visits, then the shallower, then the younger; the node; the row above it.
    using Candidate = std::tuple<uint64_t, int32_t, uint64_t, int32_t, int>;
    std::priority_queue<Candidate> candidates;
    const auto offer = [&](int32_t node, int parent_row) {
      candidates.emplace(trie_[node].visits, -trie_[node].depth, trie_[node].birth, node,
                         parent_row);
    };
    for (int32_t node = trie_.follow(state_); trie_[node].depth >= kShortestBorder;
         node = trie_.follow(trie_[node].failure)) {
      offer(node, kBorder);
    }
    // The first node taken is a border, which stands for the root, so the rows always fit.
    for (int taken = 0; taken < tree.budget() && !candidates.empty(); ++taken) {
      const int32_t node = std::get<3>(candidates.top());
      const int parent_row = std::get<4>(candidates.top());
      candidates.pop();
      const int row = parent_row == kBorder ? 0 : tree.child(parent_row, trie_[node].token);
      for (int32_t child = trie_[node].first_child; child != NgramTrie::kNone;
           child = trie_[child].next_sibling) {
        offer(child, row);
      }
    }
  }

  void add_logits_tree(DraftTree& tree) {
    struct Open {
      int row, depth, breadth;
    };
    std::queue<Open> open({Open{0, 0, ES_TOP_K}});
    for (; !open.empty() && !tree.full(); open.pop()) {
      const Open node = open.front();
      const int32_t* ids = successors(tree.token(node.row));
      if (ids[0] == kUnseen) continue;
      int breadth = node.depth == 1 ? node.breadth : node.breadth / 2;
      for (int rank = 0; rank < node.breadth && !tree.full(); ++rank, breadth /= 2) {
        open.push({tree.child(node.row, ids[rank]), node.depth + 1, std::max(breadth, 1)});
      }
    }
  }

  int vocab_size_;
  size_t ngram_;
  NgramTrie trie_;
  NgramTrie::Link state_;
  std::vector<int32_t> window_;      // the history's last `ngram_` tokens
  std::vector<int32_t> successors_;  // [vocab_size][ES_TOP_K]
};

}  // namespace
}  // namespace edgespec

using edgespec::guarded;

struct EsRacer {
  edgespec::Racer racer;
};

int es_racer_create(int32_t vocab_size, int32_t ngram, int32_t max_nodes, EsRacer** racer) {
  return guarded([&] {
    edgespec::require(vocab_size > 0, "the vocabulary is empty");
    edgespec::require(ngram >= 2 && max_nodes >= ngram && max_nodes < INT32_MAX,
                      "the node pool must hold one n-gram of at least two tokens");
    *racer = new EsRacer{{vocab_size, ngram, max_nodes}};
  });
}

void es_racer_destroy(EsRacer* racer) { delete racer; }

int es_racer_begin(EsRacer* racer, const int32_t* prompt, int32_t count) {
  return guarded([&] { racer->racer.begin(prompt, count); });
}

int es_racer_extend(EsRacer* racer, const int32_t* tokens, int32_t count) {
  return guarded([&] { racer->racer.extend(tokens, count); });
}

int es_racer_observe(EsRacer* racer, const int32_t* tokens, const int32_t* top_ids, int32_t count) {
  return guarded([&] { racer->racer.observe(tokens, top_ids, count); });
}

int es_racer_draft(EsRacer* racer, int32_t budget, int32_t* tokens, int32_t* parents,
                   int32_t* rows) {
  return guarded([&] { *rows = racer->racer.draft(budget).write(tokens, parents); });
}
