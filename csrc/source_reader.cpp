#include "source_reader.h"

#include <algorithm>
#include <cstring>
#include <system_error>

#include "reader.h"
#include "timeline.h"

namespace outsize {
namespace {

constexpr int64_t kRows = Interleaver::kRows, kPage = 4096;
constexpr int64_t kLargestRequest = 1 << 20;  // It is interleaved and checked in the L2 cache.
constexpr int64_t kSlack = 64 << 10;          // In a buffer, for alignment and separate scales.
constexpr int64_t kLargestGap = 64 << 10;     // Reading over one costs less than another request.
constexpr int kMostKeptOpen = 64;             // Any other file is opened for each request.

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whole pages of a file, and their place in a bounce buffer.
struct Range {
  int file;
  int64_t start, end;  // The end is that of the bytes that are wanted, which may be the file's.
  int64_t place = 0;

  int64_t size() const { return ceil_div(end - start, kPage) * kPage; }
};

// The most that a panel's rows take in a buffer, wherever they lie.
int64_t panel_room(const SourceIndex::Matrix& matrix) {
  const std::span<const RowField> fields = matrix.interleaver->fields();
  int64_t bytes = 0;
  for (size_t field = 0; field < fields.size(); ++field) {
    const int64_t apart = std::abs(fields[field].start - fields[0].start);
    const bool among_codes = field && matrix.files[field] == matrix.files[0] &&
                             fields[field].row_stride == fields[0].row_stride &&
                             fields[field].group_stride == fields[0].group_stride &&
                             apart < fields[0].group_stride;
    bytes += among_codes ? apart : matrix.interleaver->row_bytes(field) + 2 * kPage;
  }
  return kRows * bytes;
}

}  // namespace

struct SourceReader::Drive {
  IoQueue slabs, requests;
  std::vector<char*> free_buffers;  // One for each request that can be under way.
};

// A slab that is being read.
struct SourceReader::Target {
  SourceSlab slab;
  const SourceIndex::Matrix* matrix;
  char* data;
  std::atomic<int> requests_left = 0;
};

// The same rows of one or more slabs, which fit one bounce buffer.
struct SourceReader::Request {
  std::span<Target> targets;
  int64_t first, rows;
  std::vector<Range> ranges = {};
  std::string fault = {};
};

SourceReader::SourceReader(std::shared_ptr<SourceIndex> index, int64_t request_bytes, int depth)
    : index_(std::move(index)),
      request_bytes_(std::min(2 * request_bytes, kLargestRequest)),
      buffer_bytes_(request_bytes_ + kSlack),
      kept_(index_->files().size()) {
  for (const SourceIndex::Matrix& matrix : index_->matrices()) {
    if (matrix.interleaver) buffer_bytes_ = std::max(buffer_bytes_, panel_room(matrix));
  }
  buffer_bytes_ = ceil_div(buffer_bytes_, kPage) * kPage;
  const int64_t buffers = kBounceBytes / buffer_bytes_;
  if (buffers == 0) throw std::length_error("a panel exceeds the bounce buffers");
  std::map<uint64_t, int> numbers;
  for (const SourceIndex::File& file : index_->files()) {
    drive_numbers_.push_back(numbers.emplace(file.drive, numbers.size()).first->second % buffers);
  }
  const int64_t drives = std::min<int64_t>(numbers.size(), buffers);
  for (int64_t drive = 0; drive < drives; ++drive) {
    const int width = std::min<int64_t>(depth, buffers / drives);
    drives_.push_back({IoQueue(kSlabsInFlight), IoQueue(width), {}});
    for (int64_t buffer = (drive + 1) * width; buffer-- > drive * width;) {
      drives_.back().free_buffers.push_back(buffers_.data() + buffer * buffer_bytes_);
    }
  }
}

SourceReader::~SourceReader() {
  for (const Drive& drive : drives_) drive.slabs.join();
}

void SourceReader::read(char* destination, std::span<const SourceSlab> slabs,
                        const std::string& name) {
  if (std::lock_guard lock(mutex_); closed_) throw std::logic_error("the file is closed");
  std::string fault;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    fault = try_reading(destination, slabs, name);
    if (fault.empty()) return;
  }
  throw Damaged(fault);
}

const IoQueue& SourceReader::queue_for(const SourceSlab& slab) { return drive_of(slab).slabs; }

void SourceReader::close() {
  for (const Drive& drive : drives_) drive.slabs.join();
  for (const Drive& drive : drives_) drive.requests.join();
  std::lock_guard lock(mutex_);
  closed_ = true;
  std::ranges::fill(kept_, nullptr);
  buffers_.discard(0, kBounceBytes);
}

SourceReader::Drive& SourceReader::drive_of(const SourceSlab& slab) {
  return drives_[drive_numbers_.at(index_->matrices().at(slab.matrix).files.at(0))];
}

std::string SourceReader::try_reading(char* destination, std::span<const SourceSlab> slabs,
                                      const std::string& name) {
  std::vector<Target> targets(slabs.size());
  for (size_t i = 0; i < slabs.size(); destination += slabs[i++].size) {
    const SourceSlab& slab = slabs[i];
    const SourceIndex::Matrix& matrix = index_->matrices().at(slab.matrix);
    const int64_t used = matrix.interleaver.value().matrix_bytes(slab.rows);
    if (slab.first_row < 0 || slab.rows < 1 || used > slab.size ||
        (matrix.order && slab.first_row + slab.rows > std::ssize(*matrix.order))) {
      throw std::out_of_range("the slab does not suit its matrix");
    }
    // Or all the threads that meet a new huge page each clear one of their own.
    for (int64_t at = 0; at < used; at += os::kHugePage) destination[at] = 0;
    std::memset(destination + used - 1, 0, slab.size - used + 1);
    targets[i].slab = slab, targets[i].matrix = &matrix, targets[i].data = destination;
  }

  // Matrices whose rows take turns in one tensor, as gpt-oss's do, share their requests.
  const auto are_mingled = [](const Target& a, const Target& b) {
    const auto place = [](const Target& x) {
      return std::tuple(x.matrix->files[0], x.matrix->interleaver->fields()[0].start,
                        x.matrix->first, x.slab.first_row, x.slab.rows);
    };
    return a.matrix->order && b.matrix->order && place(a) == place(b);
  };
  std::vector<Request> requests;
  for (size_t first = 0, end = 1; first < targets.size(); first = end++) {
    while (end < targets.size() && are_mingled(targets[first], targets[end])) ++end;
    const int64_t rows = targets[first].slab.rows;
    const int64_t bytes = (end - first) * targets[first].matrix->interleaver->matrix_bytes(rows);
    const int64_t step = ceil_div(ceil_div(rows, kRows), ceil_div(bytes, request_bytes_)) * kRows;
    for (int64_t row = 0; row < rows; row += step) {
      plan(std::span(targets).subspan(first, end - first), row, std::min(step, rows - row),
           requests);
    }
  }

  std::vector<std::shared_ptr<IoJob>> jobs;
  try {
    for (Request& request : requests) {
      request.fault = name + " could not be read. Start again.";  // Unless its job ends well.
      jobs.push_back(drive_of(request.targets[0].slab).requests.submit([&] {
        request.fault = carry_out(request, name);
      }));
    }
  } catch (...) {
    for (const std::shared_ptr<IoJob>& job : jobs) job->abandon();
    throw;
  }
  // The last first, so that this thread is seldom woken twice.
  for (; !jobs.empty(); jobs.pop_back()) jobs.back()->join();
  const auto failed =
      std::ranges::find_if(requests, [](auto& each) { return !each.fault.empty(); });
  return failed == requests.end() ? "" : failed->fault;
}

// Adds requests for those rows, which it divides until they fit a buffer.
void SourceReader::plan(std::span<Target> targets, int64_t first, int64_t rows,
                        std::vector<Request>& out) {
  Request request = {targets, first, rows};
  if (locate(request, kLargestGap) > buffer_bytes_) {
    if (const int64_t half = ceil_div(rows, 2 * kRows) * kRows; half < rows) {
      plan(targets, first, half, out);
      return plan(targets, first + half, rows - half, out);
    }
    if (targets.size() > 1) {
      plan(targets.first(1), first, rows, out);
      return plan(targets.subspan(1), first, rows, out);
    }
    if (locate(request, 0) > buffer_bytes_) throw std::length_error("a panel exceeds its buffer");
  }
  for (Target& target : targets) ++target.requests_left;
  out.push_back(std::move(request));
}

// Sets a request's ranges, joined wherever at most `gap` lies between them, and gives their size.
int64_t SourceReader::locate(Request& request, int64_t gap) const {
  std::vector<Range> wanted;
  for (const Target& target : request.targets) {
    const SourceIndex::Matrix& matrix = *target.matrix;
    const int64_t first = target.slab.first_row + request.first;
    const int64_t run = matrix.order ? 1 : request.rows;
    for (size_t index = 0; index < matrix.files.size(); ++index) {
      const RowField& field = matrix.interleaver->fields()[index];
      const int64_t bytes = matrix.interleaver->row_bytes(index);
      for (int64_t row = first; row < first + request.rows; row += run) {
        const int64_t start = field.row_start(matrix.stored_row(row)) / kPage * kPage;
        const int64_t end = field.row_start(matrix.stored_row(row + run - 1)) + bytes;
        wanted.push_back({matrix.files[index], start, end});
      }
    }
  }
  std::ranges::sort(wanted, {}, [](const Range& x) { return std::pair(x.file, x.start); });
  std::vector<Range>& ranges = request.ranges = {wanted[0]};
  for (Range range : wanted) {
    if (Range& last = ranges.back();
        range.file == last.file && range.start <= last.start + last.size() + gap) {
      last.end = std::max(last.end, range.end);
    } else {
      range.place = last.place + last.size();
      ranges.push_back(range);
    }
  }
  return ranges.back().place + ranges.back().size();
}

// Gives what went wrong, if anything did. A slab is checked by the last of its requests.
std::string SourceReader::carry_out(const Request& request, const std::string& name) {
  std::vector<char*>& free_buffers = drive_of(request.targets[0].slab).free_buffers;
  const auto hand_back = [&](char* buffer) {
    std::lock_guard lock(mutex_);
    free_buffers.push_back(buffer);
  };
  std::unique_lock lock(mutex_);
  std::unique_ptr<char, decltype(hand_back)> buffer(free_buffers.back(), hand_back);
  free_buffers.pop_back();
  lock.unlock();
  for (const Range& range : request.ranges) {
    const auto read = [&] {
      const int error = open(range.file)
                            ->read(buffer.get() + range.place, range.size(), range.start,
                                   range.end - range.start);
      if (error) throw std::system_error(error, std::generic_category());
    };
    try {
      timeline::timed("disk:read", read,
                      [&] { return timeline::Cost{.bytes = static_cast<double>(range.size())}; });
    } catch (const std::system_error& error) {
      const std::string change = index_->change(request.targets[0].slab.matrix);
      if (!change.empty()) return change;
      return index_->files()[range.file].path + " is damaged: " + name + " cannot be read (" +
             error.code().message() + "). Check the drive, and copy or download it again.";
    }
  }
  interleave(request, buffer.get());
  buffer.reset();
  for (Target& target : request.targets) {
    if (--target.requests_left > 0) continue;
    std::string fault = index_->check(target.slab, target.data, name);
    if (!fault.empty()) return fault;
  }
  return "";
}

void SourceReader::interleave(const Request& request, const char* buffer) const {
  for (const Target& target : request.targets) {
    const SourceIndex::Matrix& matrix = *target.matrix;
    const Interleaver& interleaver = *matrix.interleaver;
    char* out = target.data + interleaver.matrix_bytes(request.first);
    Interleaver::Rows rows = {};
    for (int64_t first = 0; first < request.rows; first += kRows) {
      const int64_t count = std::min(kRows, request.rows - first);
      for (size_t index = 0; index < matrix.files.size(); ++index) {
        const int file = matrix.files[index];
        for (int64_t row = 0; row < count; ++row) {
          const int64_t start = interleaver.fields()[index].row_start(
              matrix.stored_row(target.slab.first_row + request.first + first + row));
          const Range& range = *std::ranges::find_if(
              request.ranges, [&](const Range& x) { return x.file == file && start < x.end; });
          rows[index][row] = buffer + range.place + (start - range.start);
        }
      }
      interleaver.interleave(rows, count, out);
      out += interleaver.panel_bytes();
    }
  }
}

std::shared_ptr<const os::UncachedFile> SourceReader::open(int file) {
  if (std::lock_guard lock(mutex_); kept_[file]) return kept_[file];
  auto opened = std::make_shared<const os::UncachedFile>(index_->files()[file].path, true);
  if (std::lock_guard lock(mutex_); !kept_[file] && kept_count_ < kMostKeptOpen) {
    kept_[file] = opened;
    ++kept_count_;
  }
  return opened;
}

void SourceItems::add(std::vector<SourceSlab> slabs, std::string name) {
  items_.emplace_back(std::move(slabs), std::move(name));
}

std::shared_ptr<Transfer> SourceItems::fetch(int number, uintptr_t address) {
  const auto& item = items_.at(number);
  if (item.first.empty()) return others_->fetch(number, address);
  // Not the shared pointer, whose release could need the GIL. The reader waits for its jobs.
  return reader_->queue_for(item.first[0]).submit([reader = reader_.get(), item, address] {
    reader->read(reinterpret_cast<char*>(address), item.first, item.second);
  });
}

}  // namespace outsize
