#include "source_index.h"

#include <stdexcept>
#include <utility>

#include "xxh3.h"

namespace outsize {

int SourceIndex::add_file(File file) {
  files_.push_back(std::move(file));
  return files_.size() - 1;
}

int SourceIndex::add_layout(BlockLayout layout) {
  layouts_.push_back(std::move(layout));
  return layouts_.size() - 1;
}

int SourceIndex::add_order(std::vector<int32_t> order) {
  orders_.push_back(std::move(order));
  return orders_.size() - 1;
}

int SourceIndex::add_matrix(int layout, std::vector<int> files, std::vector<RowField> fields,
                            int64_t groups, int nibble_run, int64_t first, int order) {
  if (files.size() != fields.size()) throw std::length_error("each field needs a file");
  Interleaver interleaver(layouts_.at(layout), std::move(fields), groups, nibble_run);
  const std::vector<int32_t>* rows = order < 0 ? nullptr : &orders_.at(order);
  matrices_.push_back({std::move(interleaver), std::move(files), first, rows});
  return matrices_.size() - 1;
}

int SourceIndex::add_converted(std::vector<int> files) {
  matrices_.push_back({std::nullopt, std::move(files)});
  return matrices_.size() - 1;
}

std::string SourceIndex::change(int matrix) const {
  int last = -1;
  for (const int number : matrices_.at(matrix).files) {
    if (std::exchange(last, number) == number) continue;
    if (const File& file = files_.at(number); os::stamp_of(file.path) != file.stamp) {
      return file.path + " was changed, moved or removed while it was in use. Start again.";
    }
  }
  return "";
}

std::string SourceIndex::check(const SourceSlab& slab, const char* data, const std::string& name) {
  const Matrix& matrix = matrices_.at(slab.matrix);
  const Key key = {slab.matrix, slab.first_row, slab.rows};
  const uint64_t found = xxh3_64(data, slab.size);
  std::unique_lock lock(mutex_);
  const auto known = checksums_.find(key);
  const bool is_first = known == checksums_.end();
  if (!is_first && known->second == found) return "";
  lock.unlock();
  if (std::string fault = change(slab.matrix); !fault.empty()) return fault;
  const std::string& path = files_[matrix.files.at(0)].path;
  if (is_first && matrix.interleaver && !matrix.interleaver->is_sound(data, slab.rows)) {
    return name + " in " + path + " holds values that are not finite. Check the checkpoint.";
  }
  lock.lock();
  if (checksums_.emplace(key, found).first->second == found) return "";
  return path + " is damaged: " + name +
         " fails the checksum of its first read. Check the drive, and copy or download it again.";
}

uint64_t SourceIndex::checksum(const SourceSlab& slab) const {
  std::lock_guard lock(mutex_);
  return checksums_.at({slab.matrix, slab.first_row, slab.rows});
}

}  // namespace outsize
