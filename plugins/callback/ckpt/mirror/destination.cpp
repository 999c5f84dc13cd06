#include "destination.hpp"

#include "local_run.hpp"

namespace dshost::ckpt {

Files list_for_certain(Destination& destination, const std::string& folder, int depth,
                       const std::filesystem::path& scratch) {
  Files listing = destination.list(folder, depth);
  if (!listing.empty()) return listing;
  leave_placeholder(destination, folder, scratch);
  listing = destination.list(folder, depth);
  if (listing.empty())
    throw std::runtime_error("it does not list a file that was just written to it");
  return listing;
}

void leave_placeholder(Destination& destination, const std::string& folder,
                       const std::filesystem::path& scratch) {
  const std::string text = "A run of dshost is about to be mirrored here.\n";
  write_text(scratch / kPlaceholder, text);
  destination.upload(scratch, folder, {{kPlaceholder, text.size()}});
}

}  // namespace dshost::ckpt
