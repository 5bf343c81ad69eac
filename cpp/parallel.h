#pragma once

#include <atomic>
#include <cstddef>
#include <future>
#include <vector>

namespace falcon {

// Hands out the numbers below `count`, each to one thread.
class Tasks {
  public:
    explicit Tasks(std::size_t count) : count_(count) {}

    bool take(std::size_t& task) { return (task = next_++) < count_; }

  private:
    const std::size_t count_;
    std::atomic<std::size_t> next_{0};
};

// Calls work(worker) for each worker at once, the first on this thread. Rethrows what any of them throws.
template <class Work>
void in_parallel(std::size_t workers, const Work& work) {
    std::vector<std::future<void>> others;
    for (std::size_t worker = 1; worker < workers; ++worker) {
        others.push_back(std::async(std::launch::async, work, worker));
    }
    work(0);
    for (auto& other : others) other.get();
}

}  // namespace falcon
