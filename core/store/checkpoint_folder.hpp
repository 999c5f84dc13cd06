// The small steps that change a checkpoints/ folder. A kill leaves each done or not done, apart
// from hidden litter.
#pragma once

#include <dshost/sdk/run_layout.hpp>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>

namespace dshost::store {

// The sibling of `path` whose name has `prefix` before it.
std::filesystem::path hidden(std::string_view prefix, const std::filesystem::path& path);

// Deletes a folder through a hidden name, so that it is never seen half gone.
void discard(const std::filesystem::path& path);
// The second half of that, for a folder that has just got its hidden name.
void empty_trash(const std::filesystem::path& trash);

// Moves `path` into its sibling set-aside/, under a name that is free there, which it returns.
std::filesystem::path set_aside(const std::filesystem::path& path);

// Points `link` at its sibling `target`, by a relative path.
void point_link(const std::filesystem::path& link, const std::string& target);

// The names of the links to checkpoints, whether those are there or not.
std::set<std::string> find_links(const std::filesystem::path& folder);

// Removes those of `links` whose checkpoints are gone.
void remove_dangling_links(const std::filesystem::path& folder, const std::set<std::string>& links);

}  // namespace dshost::store
