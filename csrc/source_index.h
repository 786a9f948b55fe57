// What is known of a checkpoint that is used where it lies: its files, where each matrix's rows are
// in them, and the checksums of the slabs that have been read.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "interleaver.h"
#include "os.h"

namespace outsize {

// Some rows of a matrix, and the bytes that they take in memory, with their padding.
struct SourceSlab {
  int32_t matrix, first_row, rows, size;
};

// It is filled before anything is read. After that, any thread may use it.
class SourceIndex {
 public:
  struct File {
    std::string path;
    os::FileStamp stamp;
    uint64_t drive;
  };
  struct Matrix {
    std::optional<Interleaver> interleaver;  // Without one, Python converts it.
    std::vector<int> files;                  // Of each field, or else all that it may come from.
    int64_t first = 0;
    const std::vector<int32_t>* order = nullptr;

    int64_t stored_row(int64_t row) const { return first + (order ? (*order)[row] : row); }
  };

  // Each gives the number of what it adds.
  int add_file(File file);
  int add_layout(BlockLayout layout);
  int add_order(std::vector<int32_t> order);
  // An `order` of -1 stands for consecutive rows.
  int add_matrix(int layout, std::vector<int> files, std::vector<RowField> fields, int64_t groups,
                 int nibble_run, int64_t first, int order);
  int add_converted(std::vector<int> files);

  const std::vector<File>& files() const { return files_; }
  const std::deque<Matrix>& matrices() const { return matrices_; }

  // These two say what is wrong, if anything. The first is whether a matrix's files have changed.
  std::string change(int matrix) const;
  // A slab must have the checksum of its first read. That read counts only if the files are still
  // as they were stamped once it has ended, since a write changes the stamp before the bytes.
  std::string check(const SourceSlab& slab, const char* data, const std::string& name);
  // Of a slab that has passed its check.
  uint64_t checksum(const SourceSlab& slab) const;

 private:
  using Key = std::tuple<int32_t, int32_t, int32_t>;

  std::vector<File> files_;
  std::deque<BlockLayout> layouts_;
  std::deque<std::vector<int32_t>> orders_;
  std::deque<Matrix> matrices_;
  mutable std::mutex mutex_;
  std::map<Key, uint64_t> checksums_;
};

}  // namespace outsize
