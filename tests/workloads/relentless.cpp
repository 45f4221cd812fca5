// Throws without pause, on two threads, through functions that are probed as PyTorch's are.
// It says "ready", then "alive" for each line of input, and at its end what the rounds came to.
#include <atomic>
#include <exception>
#include <iostream>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <unistd.h>

#include "small_driver.h"

#define PROBED __attribute__((noipa, visibility("default")))

namespace c10 {
PROBED void reportOutOfMemoryToProfiler(int64_t bytes, size_t, size_t, uint16_t) {
    throw std::length_error("refused " + std::to_string(bytes));
}
}

namespace torch::autograd {
struct Engine {
    PROBED std::string execute(uint64_t bytes) {
        const uint16_t first_gpu = 1;
        try {
            if (allocate_and_free(bytes)) c10::reportOutOfMemoryToProfiler(bytes, 0, 0, first_gpu);
        } catch (...) {
            std::rethrow_exception(std::current_exception());
        }
        return "allocated " + std::to_string(bytes);
    }
};
}

static std::atomic<bool> is_over;

struct Worker {
    std::set<std::string> outcomes;
    std::atomic<uint64_t> rounds{0};
    std::thread thread{[this] { work(); }};

    void work() {
        for (; !is_over; rounds++) {
            try {
                outcomes.insert(torch::autograd::Engine().execute(rounds % 2 ? TOO_MANY_BYTES : FITTING_BYTES));
                // Some rounds end with a rest, which leaves the tracer a share of a small machine.
                if (rounds % 16 == 0) usleep(1000);
            } catch (const std::length_error &error) {
                outcomes.insert(error.what());
            }
        }
    }

    void await_both_kinds_of_round() {
        for (uint64_t goal = rounds + 3; rounds < goal;) usleep(100);
    }
};

int main() {
    start_driver();
    Worker workers[2];
    std::string word = "ready";
    for (std::string line;; word = "alive") {
        for (Worker &worker : workers) worker.await_both_kinds_of_round();
        std::cout << word << std::endl;
        if (!std::getline(std::cin, line)) break;
    }
    is_over = true;
    for (Worker &worker : workers) {
        worker.thread.join();
        for (const std::string &outcome : worker.outcomes) std::cout << outcome << std::endl;
    }
    return 3;
}
