#include "ngram_trie.h"

namespace edgespec {

NgramTrie::NgramTrie(int capacity) : capacity_(capacity), nodes_(1) {
  nodes_.reserve(capacity + 1);
  edges_.reserve(capacity);
}

void NgramTrie::insert(const int32_t* window, int length) {
  int32_t parent = kRoot;
  for (int i = 0; i < length; ++i) {
    int32_t node = child(parent, window[i]);
    if (node == kNone) {
      node = add_child(parent, window[i]);
    } else {
      leave_ring(node);
    }
    // Right behind its parent: the path becomes the newest part of the ring, in order of depth.
    enter_ring_behind(node, parent);
    ++nodes_[node].visits;
    parent = node;
  }
}

void NgramTrie::build_failure_links() {
  std::vector<int32_t> by_depth{kRoot};
  for (size_t i = 0; i < by_depth.size(); ++i) {
    const Node& parent = nodes_[by_depth[i]];
    for (int32_t node = parent.first_child; node != kNone; node = nodes_[node].next_sibling) {
      nodes_[node].failure = i == 0 ? Link{} : advance(parent.failure, nodes_[node].token);
      by_depth.push_back(node);
    }
  }
}

NgramTrie::Link NgramTrie::advance(Link state, int32_t token) const {
  for (int32_t node = follow(state);; node = follow(nodes_[node].failure)) {
    const int32_t next = child(node, token);
    if (next != kNone) return {next, nodes_[next].birth};
    if (node == kRoot) return {};
  }
}

int32_t NgramTrie::child(int32_t parent, int32_t token) const {
  const auto found = edges_.find(edge(parent, token));
  return found == edges_.end() ? kNone : found->second;
}

int32_t NgramTrie::add_child(int32_t parent, int32_t token) {
  int32_t index = size();
  if (index > capacity_) {
    index = evict_oldest();
  } else {
    nodes_.emplace_back();
  }
  Node& node = nodes_[index] = Node{};
  node.token = token;
  node.depth = nodes_[parent].depth + 1;
  node.parent = parent;
  node.birth = ++births_;
  node.next_sibling = nodes_[parent].first_child;
  if (node.next_sibling != kNone) nodes_[node.next_sibling].previous_sibling = index;
  nodes_[parent].first_child = index;
  edges_.emplace(edge(parent, token), index);
  return index;
}

int32_t NgramTrie::evict_oldest() {
  const int32_t index = nodes_[kRoot].newer;
  const Node& node = nodes_[index];
  if (node.previous_sibling == kNone) {
    nodes_[node.parent].first_child = node.next_sibling;
  } else {
    nodes_[node.previous_sibling].next_sibling = node.next_sibling;
  }
  if (node.next_sibling != kNone) {
    nodes_[node.next_sibling].previous_sibling = node.previous_sibling;
  }
  edges_.erase(edge(node.parent, node.token));
  leave_ring(index);
  return index;
}

void NgramTrie::leave_ring(int32_t node) {
  nodes_[nodes_[node].older].newer = nodes_[node].newer;
  nodes_[nodes_[node].newer].older = nodes_[node].older;
}

void NgramTrie::enter_ring_behind(int32_t node, int32_t newer) {
  const int32_t older = nodes_[newer].older;
  nodes_[node].newer = newer;
  nodes_[node].older = older;
  nodes_[older].newer = node;
  nodes_[newer].older = node;
}

}  // namespace edgespec
