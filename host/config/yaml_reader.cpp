#include <deque>
#include <set>

#include "host/config/readers.hpp"
#include "host/config/yaml_events.hpp"

namespace dshost::host {
namespace {

// Every node and every merged key counts, so that aliases cannot multiply the work.
constexpr size_t kMostNodes = 8 * kMostKeys;

std::string text_of(const yaml_char_t* text) {
  return text == nullptr ? "" : reinterpret_cast<const char*>(text);
}

struct Node {
  enum class Shape : uint8_t { kScalar, kList, kMap };
  struct Entry {
    const Node* key;  // null in a list
    const Node* value;
  };

  Shape shape = Shape::kScalar;
  size_t line = 0;
  std::string text;
  Form form = Form::kText;
  std::vector<Entry> entries;
};

// Builds the tree from events, where libyaml's own would lose the difference between a tag that
// was written and one that it guessed, and would allow cycles.
class Composer {
 public:
  Composer(YamlEvents& events, LayerBuilder& builder) : events_(events), builder_(builder) {}

  // The node that the current event begins.
  const Node& compose(size_t depth) {
    const yaml_event_t& event = events_.current();
    if (event.type == YAML_ALIAS_EVENT) return resolve(text_of(event.data.alias.anchor));
    if (depth > 2 * kDeepestNesting) builder_.fail("this is nested too deeply");
    spend();
    Node& node = nodes_.emplace_back(Node{.line = events_.line()});
    std::string anchor;
    if (event.type == YAML_SCALAR_EVENT) {
      anchor = text_of(event.data.scalar.anchor);
      read_scalar(node);
    } else if (event.type == YAML_SEQUENCE_START_EVENT) {
      anchor = text_of(event.data.sequence_start.anchor);
      known_tag(event.data.sequence_start.tag, {"seq"});
      read_list(node, depth);
    } else {
      anchor = text_of(event.data.mapping_start.anchor);
      known_tag(event.data.mapping_start.tag, {"map"});
      read_map(node, depth);
    }
    if (!anchor.empty()) anchors_[anchor] = &node;
    return node;
  }

 private:
  void spend() {
    if (++spent_ > kMostNodes) builder_.fail("there are more keys and values than the limit");
  }

  const Node& resolve(const std::string& anchor) const {
    const auto found = anchors_.find(anchor);
    if (found != anchors_.end()) return *found->second;
    builder_.fail("this alias has no anchor above it; put quotes around text that begins with *");
  }

  // Without its prefix. Any other tag asks for something, such as an include, that is not done.
  std::string known_tag(const yaml_char_t* written, const Names& known) const {
    constexpr std::string_view kPrefix = "tag:yaml.org,2002:";
    if (written == nullptr) return "";
    const std::string tag = text_of(written);
    const bool is_standard = tag.starts_with(kPrefix);
    std::string name = is_standard ? tag.substr(kPrefix.size()) : tag;
    if (is_standard && contains(known, name)) return name;
    builder_.fail("the tag " + quote((is_standard ? "!!" : "") + name) +
                  " is not supported; write a plain value, in quotes if it begins with !");
  }

  void read_scalar(Node& node) const {
    const auto& scalar = events_.current().data.scalar;
    const std::string tag = known_tag(scalar.tag, {"str", "int", "float", "bool", "null"});
    node.text.assign(reinterpret_cast<const char*>(scalar.value), scalar.length);
    if (tag == "str" || (tag.empty() && scalar.style != YAML_PLAIN_SCALAR_STYLE)) return;
    const bool is_null = contains({"", "~", "null", "Null", "NULL"}, node.text);
    if (tag == "null" && !is_null) builder_.fail("a value is tagged !!null; keep one of the two");
    node.form = is_null ? Form::kNull : Form::kPlainYaml;
  }

  void read_list(Node& node, size_t depth) {
    node.shape = Node::Shape::kList;
    while (events_.advance() != YAML_SEQUENCE_END_EVENT) {
      spend();
      node.entries.push_back({nullptr, &compose(depth + 1)});
    }
  }

  void read_map(Node& node, size_t depth) {
    node.shape = Node::Shape::kMap;
    const Node* merged = nullptr;
    while (events_.advance() != YAML_MAPPING_END_EVENT) {
      const Node& key = compose(depth + 1);
      if (key.shape != Node::Shape::kScalar || key.text.size() > kLongestKey) {
        builder_.fail("a key must be a setting's name; put quotes around text that begins with {");
      }
      const bool merges = key.text == "<<" && key.form == Form::kPlainYaml;
      if (merges && merged != nullptr) builder_.fail("'<<' is given twice; write <<: [*a, *b]");
      events_.advance();
      const Node& value = compose(depth + 1);
      spend();
      if (merges) {
        merged = &value;
      } else {
        node.entries.push_back({&key, &value});
      }
    }
    if (merged != nullptr) merge(*merged, node);
  }

  // The section's own keys win, then those of the first source.
  void merge(const Node& merged, Node& node) {
    std::set<std::string> taken;
    for (const Node::Entry& own : node.entries) taken.insert(canonical(own.key->text));
    const bool is_list = merged.shape == Node::Shape::kList;
    for (const Node::Entry& each :
         is_list ? merged.entries : std::vector{Node::Entry{{}, &merged}}) {
      const Node& source = *each.value;
      spend();
      builder_.move_to(source.line);
      if (source.shape != Node::Shape::kMap) builder_.fail("'<<' merges sections, as in <<: *a");
      for (const Node::Entry& entry : source.entries) {
        spend();
        if (!taken.contains(canonical(entry.key->text))) node.entries.push_back(entry);
      }
      // Only now, so that a key which the source has twice is still refused.
      for (const Node::Entry& entry : source.entries) taken.insert(canonical(entry.key->text));
    }
  }

  YamlEvents& events_;
  LayerBuilder& builder_;
  std::deque<Node> nodes_;
  std::map<std::string, const Node*> anchors_;
  size_t spent_ = 0;
};

// The builder's limits end this, whatever the aliases expand to.
void flatten(const Node& node, LayerBuilder& builder) {
  if (node.shape == Node::Shape::kScalar) {
    builder.value(node.form == Form::kNull ? "" : node.text, node.form);
  } else if (node.shape == Node::Shape::kList) {
    builder.open_list();
    for (const Node::Entry& entry : node.entries) flatten(*entry.value, builder);
    builder.close_list();
  } else {
    builder.open_section();
    for (const Node::Entry& entry : node.entries) {
      builder.move_to(entry.key->line);
      builder.key(entry.key->text);
      flatten(*entry.value, builder);
    }
    builder.close_section();
  }
}

}  // namespace

void read_yaml(std::string_view text, LayerBuilder& builder, size_t first_line) {
  YamlEvents events(text, builder, first_line);
  Composer composer(events, builder);
  const Node* document = nullptr;
  events.advance();  // the stream's start
  while (events.advance() == YAML_DOCUMENT_START_EVENT) {
    events.advance();
    const Node& root = composer.compose(0);
    events.advance();  // the document's end
    if (root.form == Form::kNull) continue;
    builder.move_to(root.line);
    if (document != nullptr) {
      builder.fail("a second document begins here; remove the ---, or give each its own --config");
    }
    document = &root;
  }
  if (document == nullptr) return;
  builder.move_to(document->line);
  flatten(*document, builder);
}

}  // namespace dshost::host
