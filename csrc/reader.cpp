#include "reader.h"

#include <algorithm>
#include <system_error>

namespace outsize {

Reader::Reader(const os::UncachedFile& file, size_t request_bytes, int depth)
    : file_(file), request_bytes_(request_bytes) {
  try {
    for (int i = 0; i < depth; ++i) threads_.emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

Reader::~Reader() { stop(); }

void Reader::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& thread : threads_) thread.join();
}

void Reader::read(char* destination, size_t size, int64_t offset) {
  if (size == 0) return;
  if (size <= 2 * request_bytes_) {  // Waking another thread would cost more than it saves.
    const int error = file_.read(destination, size, offset);
    if (error != 0) throw std::system_error(error, std::generic_category());
    return;
  }
  // Or all the threads that meet a new huge page each clear one of their own.
  for (size_t at = 0; at < size + os::kHugePage; at += os::kHugePage)
    destination[std::min(at, size - 1)] = 0;
  Job job{destination, size, offset};
  std::unique_lock lock(mutex_);
  jobs_.push_back(&job);
  wake_.notify_all();
  job.done.wait(lock, [&] { return job.finished == size; });
  if (job.error != 0) throw std::system_error(job.error, std::generic_category());
}

void Reader::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job& job = *jobs_.front();
    const size_t start = job.issued;
    const size_t size = std::min(request_bytes_, job.size - start);
    job.issued += size;
    if (job.issued == job.size) jobs_.pop_front();
    lock.unlock();
    const int error = file_.read(job.destination + start, size, job.offset + start);
    lock.lock();
    if (error != 0) job.error = error;
    job.finished += size;
    if (job.finished == job.size) job.done.notify_one();
  }
}

}  // namespace outsize
