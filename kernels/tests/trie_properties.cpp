// Seeded property tests of NgramTrie, with pools so small that nearly every insertion evicts.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <vector>

#include "../drafters/ngram_trie.h"

namespace {

using edgespec::NgramTrie;
using Tokens = std::vector<int32_t>;

void expect(bool holds, const char* property) {
  if (holds) return;
  std::printf("violated: %s\n", property);
  std::exit(1);
}

Tokens spelling(const NgramTrie& trie, int32_t node) {
  Tokens tokens;
  for (; node != NgramTrie::kRoot; node = trie[node].parent) {
    tokens.insert(tokens.begin(), trie[node].token);
  }
  return tokens;
}

bool ends_with(const Tokens& text, const Tokens& end) {
  return end.size() <= text.size() && std::equal(end.rbegin(), end.rend(), text.rbegin());
}

// The same trie, written the slow and obvious way.
struct Oracle {
  struct Entry {
    uint64_t visits = 0;
    std::pair<int, int> recency;
  };

  void insert(const Tokens& window, size_t capacity) {
    ++time;
    for (int depth = 1; depth <= static_cast<int>(window.size()); ++depth) {
      Entry& entry = entries[Tokens(window.begin(), window.begin() + depth)];
      entry = {entry.visits + 1, {time, -depth}};
    }
    const auto older = [](auto& a, auto& b) { return a.second.recency < b.second.recency; };
    while (entries.size() > capacity) {
      entries.erase(std::min_element(entries.begin(), entries.end(), older));
    }
  }

  Tokens longest_known_end(Tokens text) const {
    while (!text.empty() && !entries.count(text)) text.erase(text.begin());
    return text;
  }

  std::map<Tokens, Entry> entries;
  int time = 0;
};

void check(const NgramTrie& trie, const Oracle& oracle, bool links_are_fresh) {
  expect(trie.size() == static_cast<int>(oracle.entries.size()) + 1, "the pool is bounded");
  std::vector<bool> seen(trie.size());
  seen[NgramTrie::kRoot] = true;
  int listed_children = 0;
  for (int32_t node = trie[NgramTrie::kRoot].older; node != NgramTrie::kRoot;
       node = trie[node].older) {
    expect(seen[trie[node].parent], "a parent is more recent than its children");
    seen[node] = true;
    const Tokens tokens = spelling(trie, node), shorter(tokens.begin() + 1, tokens.end());
    const auto entry = oracle.entries.find(tokens);
    expect(entry != oracle.entries.end(), "the least recent leaf is the one evicted");
    expect(entry->second.visits == trie[node].visits, "visits are counted");
    const Tokens failure = spelling(trie, trie.follow(trie[node].failure));
    expect(ends_with(shorter, failure), "no link leads to an evicted node's successor");
    expect(!links_are_fresh || failure == oracle.longest_known_end(shorter),
           "a fresh link leads to the longest known suffix");
  }
  for (int32_t node = 0; node < trie.size(); ++node) {
    expect(seen[node], "every node is in the ring");
    for (int32_t child = trie[node].first_child; child != NgramTrie::kNone;
         child = trie[child].next_sibling, ++listed_children) {
      expect(trie[child].parent == node, "no evicted node stays among the children");
    }
  }
  expect(listed_children == trie.size() - 1, "every node is among its parent's children");
}

}  // namespace

int main() {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const size_t ngram = 2 + random() % 5, capacity = ngram + random() % 40;
    const unsigned alphabet = 2 + random() % 4;
    NgramTrie trie(static_cast<int>(capacity));
    NgramTrie::Link state;
    Oracle oracle;
    Tokens text;
    for (int step = 0; step < 300; ++step) {
      text.push_back(random() % alphabet);
      state = trie.advance(state, text.back());
      if (text.size() < ngram) continue;
      const Tokens window(text.end() - ngram, text.end());
      trie.insert(window.data(), static_cast<int>(ngram));
      oracle.insert(window, capacity);
      const bool builds = random() % 10 == 0;
      if (builds) trie.build_failure_links();
      check(trie, oracle, builds);
      expect(ends_with(text, spelling(trie, trie.follow(state))),
             "a match is a suffix of the text");
    }
  }
  std::puts("all properties hold");
}
