// From the text of a config file to its keys and values.
#include "host/config/config_file.hpp"
#include "tests/unit/host/refusal.hpp"

namespace dshost::host {
namespace {

// "key=text" for each setting and each entry of a list, and "key" for null.
std::string contents(const std::string& file, const std::string& text) {
  const Layer layer = parse_config(text, file);
  Names parts;
  if (layer.model) parts.push_back("model=" + *layer.model);
  for (const std::string& name : layer.plugins) parts.push_back("plugin=" + name);
  for (const Assignment& given : layer.assignments) {
    parts.push_back(given.key + (given.form == Form::kNull ? "" : "=" + given.text));
  }
  return join(parts, " | ");
}

std::string json(const std::string& text) { return contents("c.json", text); }
std::string yaml(const std::string& text) { return contents("c.yaml", text); }
std::string csv(const std::string& text) { return contents("c.csv", text); }

std::string with_line_ends(const std::string& text, const std::string& end) {
  std::string result;
  for (const char c : text) result += c == '\n' ? end : std::string(1, c);
  return result;
}

TEST(EveryFormat, GivesTheSameWithAByteOrderMarkAndAnyLineEnd) {
  const std::map<std::string, std::string> files{
      {"c.json",
       "{ // why\n\"optim\": {\"lr\": 1.10}, /* and */ \"max_steps\": null,\n"
       "\"model\": \"é 1\", \"plugin\": [\"a\", \"b\"]}\n"},
      {"c.YML", "# why\noptim:\n  lr: 1.10  # and\nmax_steps:\nmodel: é 1\nplugin:\n- a\n- b\n"},
      {"c.CSV", "# \"why\noptim.lr,1.10\nmax_steps,\nmodel,é 1\nplugin,a\nplugin,b\n"}};
  for (const auto& [file, text] : files) {
    for (const char* end : {"\n", "\r\n", "\r"}) {
      for (const std::string mark : {"", "\xEF\xBB\xBF"}) {
        EXPECT_EQ(contents(file, mark + with_line_ends(text, end)),
                  "model=é 1 | plugin=a | plugin=b | optim.lr=1.10 | max_steps");
      }
    }
  }
}

TEST(EveryFormat, RefusesWhatIsNotUtf8TextWithinTheLimit) {
  for (const std::string file : {"c.json", "c.yaml", "c.csv"}) {
    EXPECT_REFUSED(contents(file, std::string("\xFF\xFE{\0", 4)), "save it as UTF-8");
    EXPECT_REFUSED(contents(file, "\r\n\r\ncaf\xE9"), file + ":3: this is not UTF-8");
    EXPECT_REFUSED(contents(file, std::string("{}\0", 3)), "not UTF-8 text");
    EXPECT_REFUSED(contents(file, " \n"), file + " is empty");
    EXPECT_REFUSED(contents(file, "```\n{}\n```"), "code fence");
    EXPECT_REFUSED(contents(file, "{}" + std::string(kMaxConfigBytes, ' ')), "larger than 1 MiB");
  }
}

TEST(EveryFormat, RefusesAKeyGivenTwiceInAnySpellingOrNesting) {
  EXPECT_REFUSED(json("{\"seed\": 1,\n\n\"seed\": 2}"),
                 "c.json:3: 'seed' is given twice, first on line 1");
  EXPECT_REFUSED(json(R"({"a.b_c": 1, "a": {"b-c": 2}})"), "'a.b-c' is given twice");
  EXPECT_REFUSED(yaml("a:\n  b_c: 1\na.b-c: 1"),
                 "c.yaml:3: 'a.b-c' is given twice, first on line 2");
  EXPECT_REFUSED(yaml("a: {b: 1}\na: {c: 1}"), "c.yaml:2: 'a' is given twice");
  EXPECT_REFUSED(yaml("plugin: [a]\nplugin: [b]"), "'plugin' is given twice");
  EXPECT_REFUSED(yaml("model: a\nmodel: {b: 1}"), "as model.OPTION");
  EXPECT_REFUSED(csv("a_b,\"x\ny\"\n\na-b,2"), "c.csv:4: 'a-b' is given twice, first on line 1");
}

TEST(AFileWithoutAKnownExtension, IsJsonOrYamlByItsFirstCharacter) {
  EXPECT_EQ(contents("pipe", "// why\n{\"a\": 1}"), "a=1");
  EXPECT_EQ(contents("pipe", "\n{\"a\": 1 /* why */}"), "a=1");
  EXPECT_EQ(contents("pipe", "a: 1"), "a=1");
  EXPECT_EQ(yaml("{a: 1}"), "a=1");
}

TEST(Json, ErrorsGiveLineKeyAndFix) {
  EXPECT_REFUSED(json("{\n\"seed\": 1,}"), "c.json:2: not valid JSON near 'seed'");
  EXPECT_REFUSED(json(R"({"seed": 1,})"), "remove the comma");
  EXPECT_REFUSED(json(R"({"plugin": ["a",]})"), "remove the comma");
  EXPECT_REFUSED(json(R"({"lr": 0,5})"), "takes a decimal point");
  EXPECT_REFUSED(json(R"({"on": True})"), "in small letters");
  EXPECT_REFUSED(json("{\n# why\n}"), "a comment begins with //");
  EXPECT_REFUSED(json(R"({"lr": NaN})"), "must be finite");
  EXPECT_REFUSED(json(R"({"lr": 1e999})"), "near 'lr': number overflow");
  EXPECT_REFUSED(json(R"({"seed": [1]})"), "'seed' cannot be a list");
  EXPECT_REFUSED(json(R"({"a": "\u0000"})"), "'a' holds a zero byte");
  EXPECT_REFUSED(json("[]"), "must hold settings by name");
}

TEST(Yaml, GuessesNoTypeButNull) {
  EXPECT_EQ(yaml("a: no\nb: 1.10\nc: 2024-01-02\nd: 1:30\ne: 0x1F\nf: 010\non: off"),
            "a=no | b=1.10 | c=2024-01-02 | d=1:30 | e=0x1F | f=010 | on=off");
  EXPECT_EQ(yaml("a: ~\nb: NULL\nc:\nd: 'null'\ne: !!str ~\nf: ''"),
            "a | b | c | d=null | e=~ | f=");
}

TEST(Yaml, MergesAnchoredSectionsWithTheOwnKeysFirst) {
  EXPECT_EQ(yaml("a: &a {x_y: &one 1, z: 2}\nb: {<<: *a, x-y: 3}\nc: *one"),
            "a.x_y=1 | a.z=2 | b.x-y=3 | b.z=2 | c=1");
  EXPECT_EQ(yaml("a: {<<: [{x: 1}, {x: 2, y: 2}]}"), "a.x=1 | a.y=2");
  EXPECT_REFUSED(yaml("a: {<<: {x: 1, x: 2}}"), "'a.x' is given twice");
  EXPECT_REFUSED(yaml("a: {<<: {x: 1}, <<: {y: 1}}"), "'<<' is given twice");
  EXPECT_REFUSED(yaml("a: {<<: 1}"), "'<<' merges sections");
  EXPECT_REFUSED(yaml("a: &a {b: *a}"), "no anchor above it");
}

TEST(Yaml, AliasesCannotMultiplyWithoutLimit) {
  const auto tower = [](const std::string& base, const auto& storey) {
    std::string text = "k0: &k0 " + base + "\n";
    for (int level = 1; level < 7; ++level) {
      Names parts;
      for (int i = 0; i < 200; ++i) parts.push_back(storey(i, "*k" + std::to_string(level - 1)));
      const std::string name = "k" + std::to_string(level);
      text += name + ": &" + name + " {" + join(parts, ", ") + "}\n";
    }
    return text;
  };
  const auto nested = [](int i, const std::string& alias) {
    return "x" + std::to_string(i) + ": " + alias;
  };
  EXPECT_REFUSED(yaml(tower("{}", nested)), "more than 4096 keys");
  EXPECT_REFUSED(yaml(tower(std::string(100000, 'x'), nested)), "more than 1 MiB");
  const Names aliases(200, "*k1");
  EXPECT_REFUSED(yaml(tower("1", nested) + "m: {<<: [" + join(aliases, ", ") + "]}"),
                 "more keys and values than the limit");
  EXPECT_REFUSED(yaml("a: " + std::string(100000, '[')), "nested too deeply");
}

TEST(Yaml, HoldsOneDocument) {
  EXPECT_EQ(yaml("%YAML 1.1\n---\na: 1\n...\n---\n"), "a=1");
  EXPECT_EQ(yaml("# a: 1\n"), "");
  EXPECT_REFUSED(yaml("a: 1\n---\na: 2\n"), "c.yaml:3: a second document");
}

TEST(Yaml, ErrorsGiveTheLineOfTheSlipAndItsFix) {
  EXPECT_REFUSED(yaml("a: 1\nb: \"x\nseed: 5\n"), "c.yaml:2: not valid YAML");
  EXPECT_REFUSED(yaml(R"(a: "C:\data")"), "single quotes around text with a backslash");
  EXPECT_REFUSED(yaml("a:\n\tb: 1\n"), "indent with spaces");
  EXPECT_REFUSED(yaml("a: 1\nb:2\nc: 3\n"), "c.yaml:2: not valid YAML");
  EXPECT_REFUSED(yaml("a: 1\nb:\u00a02\n"), "no-break spaces");
  EXPECT_REFUSED(yaml("a: *.bias"), "quotes around text that begins with *");
  EXPECT_REFUSED(yaml("a: 1\nb: \x01"), "c.yaml:2: not valid YAML: control characters");
  EXPECT_REFUSED(yaml("a: !include b.yaml"), "the tag '!include' is not supported");
  EXPECT_REFUSED(yaml("a: !!python/tuple [1]"), "the tag '!!python/tuple'");
  EXPECT_REFUSED(yaml("plugin:\n- ckpt: {every: 5}"), "'plugin' must be a list of names");
  EXPECT_REFUSED(yaml("seed=1"), "must hold settings by name");
}

TEST(Csv, IsTheSameHoweverItWasSaved) {
  for (const char* text : {
           "a,1\nb,x y",
           "key,value\na,1\nb,x y\n",
           " Parameter , VALUE \n a , 1 \n b , x y \n",
           "\"key\",\"value\"\n\"a\",\"1\"\n\"b\", \"x y\"\n",
           "a;1\nb;x y\n",
           "sep=;\nkey;value\na;1\nb;x y\n",
           "key\tvalue\na\t1\nb\t\"x y\"\n",
           "a,1,,\n,,,\n  \nb,x y,,\n,,,\n",
           "value,name\n1,a\nx y,b\n",
           "key,value,notes\na,1,\"big, or not\"\nb,x y\n",
           ",key,value\n0,a,1\n1,b,x y\n",
           "\tkey\tvalue\n\ta\t1\n\tb\tx y\n",
           "\"# first, a title\";\na;1\nb;x y\n",
       }) {
    EXPECT_EQ(csv(text), "a=1 | b=x y") << text;
  }
}

TEST(Csv, QuotesKeepWhatIsInThem) {
  EXPECT_EQ(csv("a,\" x,\"\"y\"\"\n# z \"\nb,C:\\d;e"), "a= x,\"y\"\n# z  | b=C:\\d;e");
  EXPECT_EQ(csv("a;x,y"), "a=x,y");
}

TEST(Csv, TakesAListAsPythonPrintsIt) {
  EXPECT_EQ(csv("plugin,\"['a', 'b']\"\nplugin,[]\nc,[d]"), "plugin=a | plugin=b | c=[d]");
  EXPECT_REFUSED(csv("c,1\nplugin,['a'"), "c.csv:2: ");
}

TEST(Csv, DropsNoCellThatMayBeASetting) {
  EXPECT_REFUSED(csv("a,1\nlr,0,5"), "c.csv:2: 'lr' seems to have a comma in its number");
  EXPECT_REFUSED(csv("key,value,notes\nsteps,1,000"), "'steps' seems to have a comma");
  EXPECT_REFUSED(csv("a,x,y"), "'a' has more than one value");
  EXPECT_REFUSED(csv("a,1\nb;2"), "c.csv:2: 'b;2' has no value");
  EXPECT_REFUSED(csv("a,1\n,2"), "c.csv:2: a setting has no name");
  EXPECT_REFUSED(csv("a,1\nkey,value\nb,2"), "c.csv:1: this row stands above the header on line 2");
  EXPECT_REFUSED(csv("a,1\nb,\"x\nc,2\n"), "c.csv:2: a quote is never closed");
  EXPECT_REFUSED(csv("a,\"x\"y"), "a quote is out of place");
  EXPECT_REFUSED(csv("key,value\n"), "holds no settings");
}

}  // namespace
}  // namespace dshost::host
