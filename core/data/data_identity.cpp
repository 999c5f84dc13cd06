#include "core/data/data_identity.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

namespace dshost {
namespace {

using nlohmann::json;

// Ranks that read meet the others this often, so that no --timeout runs out.
constexpr int64_t kRoundNs = 50'000'000;

std::string text_of(const PrefixHash& prefix) {
  std::ostringstream text;
  text << prefix.bytes << " bytes with the hash " << std::hex << prefix.hash;
  return text.str();
}

bool lists(const json& numbers, uint64_t number) {
  return std::ranges::find(numbers, json(number)) != numbers.end();
}

}  // namespace

std::string DataIdentity::describe() {
  has_files_ = ranks_.any(!files_.empty());
  if (!has_files_) return "";
  std::string size = std::to_string(files_.size()) + " bytes";
  refuse_unequal(size);

  // Two small files can be written within one tick of the clock. Inodes tell those apart, but some
  // mounts number them anew on each node, which must not make large data look like a copy.
  stamp_ = files_.stamp();
  const std::string mine = std::to_string(is_small() ? stamp_.inodes : stamp_.changed);
  const std::vector<std::string> all = ranks_.gather(mine);
  is_reader_ = std::ranges::find(all, mine) - all.begin() == ranks_.rank();
  has_copies_ = std::ranges::count(all, mine) != std::ssize(all);
  if (!is_small()) return size;

  read_up_to(files_.size(), known_, is_reader_);
  refuse_unequal(is_reader_ ? text_of(known_) : "");
  return ranks_.gather(text_of(known_)).front();
}

std::string DataIdentity::go_on_from(const json& record) {
  if (is_small()) return "";
  std::string difference;
  if (record.is_object() && record.at("size") == files_.size()) {
    const PrefixHash before{std::min(record.at("hashed").get<uint64_t>(), files_.size()),
                            record.at("hash")};
    if (lists(record.at("changed"), stamp_.changed)) known_ = before;
    read_up_to(before.bytes, known_, is_reader_);
    if (is_reader_ && known_ != before) {
      difference = "the bytes of " + files_.description() + " have changed";
    } else if (before.bytes < files_.size() && !lists(record.at("modified"), stamp_.modified)) {
      difference = files_.description() + " has been modified, and the run had not yet read " +
                   "all of it, so the bytes cannot be compared";
    }
    difference = ranks_.first_reason(difference);
  }
  if (has_copies_) {
    read_up_to(files_.size(), known_, is_reader_);
    refuse_unequal(is_reader_ ? text_of(known_) : "");
  }
  hash_the_rest();
  return difference.empty() ? "" : "\n  " + name_ + ": " + difference;
}

void DataIdentity::check() {
  if (!has_files_) return;
  // Before the stamp is taken, or that would not vouch for it.
  const PrefixHash reached = background_ ? background_->reached() : known_;
  const FileStamp now = is_reader_ ? files_.stamp() : stamp_;
  const bool is_in_doubt = now != stamp_;
  if (!is_in_doubt) known_ = reached;
  if (!ranks_.any(is_in_doubt)) return;

  // A file that was only touched, linked or given other permissions is still the same.
  if (is_in_doubt) background_.reset();
  bool differs =
      now.size != stamp_.size || (known_.bytes < files_.size() && now.modified != stamp_.modified);
  PrefixHash again;
  read_up_to(known_.bytes, again, is_in_doubt && !differs);
  differs |= is_in_doubt && again != known_;
  const std::string changed = ranks_.first_reason(differs ? files_.description() : "");
  if (!changed.empty()) {
    throw std::runtime_error("the " + name_ + " was modified while the run was reading it: " +
                             changed + ". Nothing made from it since has been saved. Put the " +
                             "data back to go on, or accept it with --allow-changes");
  }
  stamp_ = now;
  if (is_in_doubt) hash_the_rest();
}

json DataIdentity::record() const {
  if (is_small()) return {};
  std::set<uint64_t> modified;
  std::set<uint64_t> changed;
  const std::string mine = is_reader_ ? json{stamp_.modified, stamp_.changed}.dump() : "";
  for (const std::string& text : ranks_.gather(mine)) {
    if (text.empty()) continue;
    const json stamp = json::parse(text);
    modified.insert(stamp[0].get<uint64_t>());
    changed.insert(stamp[1].get<uint64_t>());
  }
  return {{"size", files_.size()},
          {"hashed", known_.bytes},
          {"hash", known_.hash},
          {"modified", modified},
          {"changed", changed}};
}

void DataIdentity::read_up_to(uint64_t bytes, PrefixHash& prefix, bool takes_part) const {
  const auto has_work = [&] { return takes_part && prefix.bytes < bytes; };
  if (has_work() && !is_small()) {
    ranks_.host().info("reading " + files_.description() +
                       " to make sure that it is the same data");
  }
  while (ranks_.any(has_work())) {
    for (const int64_t end = monotonic_ns() + kRoundNs; has_work() && monotonic_ns() < end;) {
      files_.extend(prefix);
    }
  }
}

// A rank that passes nothing is not compared.
void DataIdentity::refuse_unequal(const std::string& mine) const {
  const std::vector<std::string> all = ranks_.gather(mine);
  const auto odd = std::ranges::find_if(
      all, [&](const std::string& each) { return !each.empty() && each != all.front(); });
  if (odd == all.end()) return;
  throw UsageError("the " + name_ + " differs between ranks: rank 0 has " + all.front() +
                   ", and rank " + std::to_string(odd - all.begin()) + " has " + *odd +
                   "; every rank must read the same files");
}

void DataIdentity::hash_the_rest() {
  if (is_reader_ && known_.bytes < files_.size()) background_.emplace(files_, known_);
}

}  // namespace dshost
