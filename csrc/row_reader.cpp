#include "row_reader.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "team.h"
#include "timeline.h"

namespace outsize {
namespace {

constexpr int64_t kRows = Interleaver::kRows, kPage = 4096;
constexpr size_t kMostKeptOpen = 160;  // Any other file is opened for each read.

int64_t whole_pages(int64_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

// Memory that suits direct reads.
class AlignedBuffer {
 public:
  // It loses its bytes if it has to grow.
  char* room(int64_t size) {
    if (size > size_) {
      data_.reset(static_cast<char*>(std::aligned_alloc(kPage, whole_pages(size))));
      size_ = data_ ? size : 0;
      if (!data_) throw std::bad_alloc();
    }
    return data_.get();
  }

 private:
  std::unique_ptr<char, decltype([](char* data) { std::free(data); })> data_;
  int64_t size_ = 0;
};

}  // namespace

// A thread's last read for each field. A scale often lies among its codes, or serves every row.
class TablePart::Pages {
 public:
  // Those bytes of a file. `read` takes the arguments of `UncachedFile::read`.
  template <class Read>
  const char* get(size_t field, const void* file, int64_t start, int64_t size, const Read& read) {
    for (size_t known = 0; known <= field; ++known) {
      const Held& held = held_[known];
      if (held.file == file && held.start <= start && start + size <= held.end) {
        return held.data + (start - held.start);
      }
    }
    Held& own = held_[field];
    const int64_t first = start / kPage * kPage, wanted = start + size - first;
    const int64_t bytes = whole_pages(wanted);
    own.file = nullptr, own.data = own.buffer.room(bytes);
    timeline::timed(
        "disk:read", [&] { own.end = first + read(own.data, bytes, first, wanted); },
        [&] { return timeline::Cost{.bytes = static_cast<double>(bytes)}; });
    own.file = file, own.start = first;
    return own.data + (start - first);
  }

  void forget() {
    for (Held& held : held_) held.file = nullptr;
  }

  AlignedBuffer panel;

 private:
  struct Held {
    AlignedBuffer buffer;
    char* data = nullptr;
    const void* file = nullptr;
    int64_t start = 0, end = 0;
  };

  std::array<Held, Interleaver::kMostFields> held_;
};

// The checkpoint's files that a table lies in, each opened when it is first read.
class RowReader::Files {
 public:
  std::shared_ptr<const os::UncachedFile> open(const SourceIndex::File& file) {
    std::lock_guard lock(mutex_);
    if (const auto found = kept_.find(&file); found != kept_.end()) return found->second;
    auto opened = std::make_shared<const os::UncachedFile>(file.path, true);
    if (kept_.size() < kMostKeptOpen) kept_[&file] = opened;
    return opened;
  }

 private:
  std::mutex mutex_;
  std::map<const SourceIndex::File*, std::shared_ptr<const os::UncachedFile>> kept_;
};

struct RowReader::Table {
  int64_t columns;
  std::vector<std::unique_ptr<TablePart>> parts = {};
  std::vector<int64_t> starts = {0};  // Each part's first row, and then the end.
  int64_t panel_bytes = 0;            // The largest.
  Files files = {};
};

namespace {

class StoredPart final : public TablePart {
 public:
  StoredPart(std::string name, Format format, int64_t rows, const SourceIndex& index, int matrix,
             RowReader::Files& files)
      : TablePart(std::move(name), format, rows,
                  index.matrices().at(matrix).interleaver.value().panel_bytes()),
        index_(&index),
        number_(matrix),
        files_(files) {}

  std::pair<const char*, int64_t> read(int64_t row, Pages& pages) const override {
    const SourceIndex::Matrix& matrix = index_->matrices()[number_];
    const Interleaver& interleaver = *matrix.interleaver;
    const std::string& path = index_->files()[matrix.files[0]].path;
    Interleaver::Rows fields = {};
    try {
      for (size_t field = 0; field < matrix.files.size(); ++field) {
        fields[field][0] = read_field(matrix, field, matrix.stored_row(row), pages);
      }
    } catch (const std::system_error& error) {
      check_files();
      throw Damaged(path + " is damaged: " + name + " cannot be read (" + error.code().message() +
                    "). Check the drive, and copy or download it again.");
    }
    check_files();  // Only now, since a write changes a file's stamp before its bytes.
    char* panel = pages.panel.room(panel_bytes);
    interleaver.interleave(fields, 1, panel);
    if (!interleaver.is_sound(panel, 1)) {
      throw Damaged(name + " in " + path +
                    " holds values that are not finite. Check the checkpoint.");
    }
    return {panel, 0};
  }

 private:
  const char* read_field(const SourceIndex::Matrix& matrix, size_t field, int64_t row,
                         Pages& pages) const {
    const SourceIndex::File& file = index_->files()[matrix.files[field]];
    const auto read = [&](char* data, int64_t size, int64_t offset, int64_t wanted) {
      // With the rest of its last page, as far as the file has that.
      wanted = std::max(wanted, std::min(size, file.stamp.size - offset));
      const int error = files_.open(file)->read(data, size, offset, wanted);
      if (error) throw std::system_error(error, std::generic_category());
      return wanted;
    };
    const int64_t start = matrix.interleaver->fields()[field].row_start(row);
    return pages.get(field, &file, start, matrix.interleaver->row_bytes(field), read);
  }

  void check_files() const {
    if (std::string fault = index_->change(number_); !fault.empty()) throw Damaged(fault);
  }

  const SourceIndex* const index_;
  const int number_;
  RowReader::Files& files_;
};

class PackedPart final : public TablePart {
 public:
  PackedPart(std::string name, Format format, int64_t rows, int64_t panel_bytes, CheckedFile file,
             int64_t offset, int64_t slab_rows, int64_t slab_bytes)
      : TablePart(std::move(name), format, rows, panel_bytes),
        file_(std::move(file)),
        offset_(offset),
        slab_rows_(slab_rows),
        slab_bytes_(slab_bytes) {}

  std::pair<const char*, int64_t> read(int64_t row, Pages& pages) const override {
    const auto read = [&](char* data, int64_t size, int64_t offset, int64_t) {
      file_.read_unchecked(data, size, offset, name);
      return size;
    };
    const int64_t slab = offset_ + row / slab_rows_ * slab_bytes_;
    const int64_t start = slab + row % slab_rows_ / kRows * panel_bytes;
    return {pages.get(0, this, start, panel_bytes, read), row % kRows};
  }

 private:
  const CheckedFile file_;
  const int64_t offset_, slab_rows_, slab_bytes_;
};

}  // namespace

// What a request's threads share. Each takes the next distinct row, until none is left.
struct RowRequest::Work {
  const Kernels& kernels;
  std::shared_ptr<const RowReader::Table> table;
  std::vector<std::pair<int64_t, size_t>> wanted = {};  // Rows in order, each with its place.
  std::vector<size_t> runs = {};  // Where each distinct row begins in those, and then their end.
  std::unique_ptr<float[]> values = {};
  std::atomic<size_t> next = 0;

  void stop() { next = runs.size(); }

  void carry_out() {
    FloatMode mode;
    TablePart::Pages pages;
    const int64_t columns = table->columns;
    for (size_t run; (run = next++) + 1 < runs.size();) {
      const auto [row, place] = wanted[runs[run]];
      float* out = values.get() + place * columns;
      unpack(row, pages, out);
      for (size_t same = runs[run] + 1; same < runs[run + 1]; ++same) {
        std::copy_n(out, columns, values.get() + wanted[same].second * columns);
      }
    }
  }

  void unpack(int64_t row, TablePart::Pages& pages, float* out) {
    const size_t number = std::ranges::upper_bound(table->starts, row) - table->starts.begin() - 1;
    const TablePart& part = *table->parts[number];
    for (int attempt = 1;; ++attempt) {
      try {
        const auto [panel, place] = part.read(row - table->starts[number], pages);
        return kernels.unpack_row(part.format, panel, place, table->columns, out);
      } catch (const Damaged&) {
        pages.forget();
        if (attempt < kAttempts) continue;
        stop();
        throw;
      }
    }
  }
};

RowRequest::~RowRequest() {
  if (work_) work_->stop();
}

float* RowRequest::result() {
  for (const std::shared_ptr<IoJob>& job : jobs_) await(*job);
  return work_->values.get();
}

RowReader::RowReader(int64_t columns, int depth)
    : table_(new Table{columns}), depth_(depth), queue_(depth) {}

void RowReader::add_stored(std::string name, Format format, int64_t rows, const SourceIndex& index,
                           int matrix) {
  add(std::make_unique<StoredPart>(std::move(name), format, rows, index, matrix, table_->files));
}

void RowReader::add_packed(std::string name, Format format, int64_t rows, int64_t panel_bytes,
                           const CheckedFile& file, int64_t offset, int64_t slab_rows,
                           int64_t slab_bytes) {
  add(std::make_unique<PackedPart>(std::move(name), format, rows, panel_bytes, file, offset,
                                   slab_rows, slab_bytes));
}

void RowReader::add(std::unique_ptr<TablePart> part) {
  table_->starts.push_back(table_->starts.back() + part->rows);
  table_->panel_bytes = std::max(table_->panel_bytes, part->panel_bytes);
  table_->parts.push_back(std::move(part));
}

std::unique_ptr<RowRequest> RowReader::request(const Kernels& kernels,
                                               std::span<const int64_t> rows) const {
  std::unique_ptr<RowRequest> request(new RowRequest(rows.size(), table_->columns));
  const auto work = request->work_ = std::make_shared<RowRequest::Work>(kernels, table_);
  for (const int64_t row : rows) {
    if (row < 0 || row >= table_->starts.back()) throw std::out_of_range("the table lacks a row");
    work->wanted.emplace_back(row, work->wanted.size());
  }
  std::ranges::sort(work->wanted);
  for (size_t at = 0; at < rows.size(); ++at) {
    if (at == 0 || work->wanted[at].first != work->wanted[at - 1].first) work->runs.push_back(at);
  }
  const int64_t distinct = work->runs.size();
  work->runs.push_back(rows.size());
  work->values.reset(new float[rows.size() * table_->columns]);
  const int64_t thread_bytes = table_->panel_bytes * 9 / 8 + 8 * kPage;
  const int64_t threads = std::clamp<int64_t>(kRowBufferBytes / thread_bytes, 1, depth_);
  while (std::ssize(request->jobs_) < std::min(threads, distinct)) {
    request->jobs_.push_back(queue_.submit([work] { work->carry_out(); }));
  }
  return request;
}

}  // namespace outsize
