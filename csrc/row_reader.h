// Reads single rows of a table that stays on the drive, many at once, and unpacks them to floats.
#pragma once

#include <map>
#include <memory>

#include "kernels/kernels.h"
#include "reader.h"
#include "source_index.h"

namespace outsize {

// The buffers of all the threads that work on one request.
constexpr int64_t kRowBufferBytes = 4 << 20;

// Some of a table's rows. Its `panel_bytes` are those of 16 rows in its format.
class TablePart {
 public:
  class Pages;

  TablePart(std::string name, Format format, int64_t rows, int64_t panel_bytes)
      : name(std::move(name)), format(format), rows(rows), panel_bytes(panel_bytes) {}
  virtual ~TablePart() = default;

  // A panel that holds the row, and its place there. It is good until `pages` are used again.
  virtual std::pair<const char*, int64_t> read(int64_t row, Pages& pages) const = 0;

  const std::string name;
  const Format format;
  const int64_t rows, panel_bytes;
};

// Rows that are on their way. Those that have not been begun are dropped with it.
class RowRequest {
 public:
  RowRequest(const RowRequest&) = delete;
  ~RowRequest();

  // Waits for them all, and gives them end to end.
  float* result();

  const size_t rows, columns;

 private:
  friend class RowReader;
  struct Work;

  RowRequest(size_t rows, size_t columns) : rows(rows), columns(columns) {}

  std::shared_ptr<Work> work_;
  std::vector<std::shared_ptr<IoJob>> jobs_;
};

// One table. Its parts are added in order, before anything is read. Then any thread may use it.
class RowReader {
 public:
  RowReader(int64_t columns, int depth);
  RowReader(const RowReader&) = delete;
  ~RowReader() { queue_.join(); }

  // A matrix of a checkpoint that is used in place, of which only the row's own pages are read.
  // The index must outlive this.
  void add_stored(std::string name, Format format, int64_t rows, const SourceIndex& index,
                  int matrix);
  // One of a packed model, where a row is spread over its panel. Slabs are `slab_bytes` apart.
  void add_packed(std::string name, Format format, int64_t rows, int64_t panel_bytes,
                  const CheckedFile& file, int64_t offset, int64_t slab_rows, int64_t slab_bytes);

  // A row that is asked for twice is read once.
  std::unique_ptr<RowRequest> request(const Kernels& kernels, std::span<const int64_t> rows) const;

  class Files;
  struct Table;

 private:
  void add(std::unique_ptr<TablePart> part);

  const std::shared_ptr<Table> table_;
  const int depth_;
  const IoQueue queue_;
};

}  // namespace outsize
