#pragma once

#include <stddef.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace edgespec {

// A trie of token windows with visit counts and Aho-Corasick failure links, in a fixed pool.
//
// Every node is more recent than its children, so the least recent node is always a leaf and can
// be evicted alone.
class NgramTrie {
 public:
  static constexpr int32_t kRoot = 0;
  static constexpr int32_t kNone = -1;

  // A reference that knows when its node has been evicted, and then leads to the root.
  struct Link {
    int32_t node = kRoot;
    uint64_t birth = 0;
  };

  struct Node {
    int32_t token = kNone, depth = 0;
    int32_t parent = kNone, first_child = kNone, next_sibling = kNone, previous_sibling = kNone;
    int32_t older = kRoot, newer = kRoot;  // a ring through the root
    uint64_t visits = 0, birth = 0;
    Link failure;
  };

  // `capacity` excludes the root, and must hold the longest window.
  explicit NgramTrie(int capacity);

  void insert(const int32_t* window, int length);
  void build_failure_links();

  // The longest match after `token` follows the match `state`.
  Link advance(Link state, int32_t token) const;

  int32_t follow(Link link) const { return nodes_[link.node].birth == link.birth ? link.node : 0; }
  const Node& operator[](int32_t node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }

 private:
  static uint64_t edge(int32_t parent, int32_t token) {
    return static_cast<uint64_t>(parent) << 32 | static_cast<uint32_t>(token);
  }

  int32_t child(int32_t parent, int32_t token) const;
  int32_t add_child(int32_t parent, int32_t token);
  int32_t evict_oldest();
  void leave_ring(int32_t node);
  void enter_ring_behind(int32_t node, int32_t newer);

  int capacity_;
  uint64_t births_ = 0;
  std::vector<Node> nodes_;
  std::unordered_map<uint64_t, int32_t> edges_;
};

}  // namespace edgespec
