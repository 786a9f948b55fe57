// Keeps a drive's queue full.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "os.h"

namespace outsize {

// Cuts reads into requests of one size and serves them in order of arrival, `depth` at a time.
class Reader {
 public:
  Reader(const os::UncachedFile& file, size_t request_bytes, int depth);
  ~Reader();

  // Sleeps until the bytes have arrived. Any number of threads may call it at once.
  void read(char* destination, size_t size, int64_t offset);

 private:
  struct Job {
    char* destination;
    size_t size;
    int64_t offset;
    size_t issued = 0;
    size_t finished = 0;
    int error = 0;
    std::condition_variable done = {};
  };

  void serve();
  void stop();

  const os::UncachedFile& file_;
  const size_t request_bytes_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job*> jobs_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace outsize
