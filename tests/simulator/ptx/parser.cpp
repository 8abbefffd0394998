// Turns PTX text into the tree of syntax.h.
#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "ptx.h"
#include "syntax.h"

namespace ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool in_word(char c) { return std::isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; }

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { next(); }

  Source module() {
    Source source;
    while (!token_.empty()) {
      if (token_ == ".entry" || token_ == ".func") {
        Function parsed = function();
        Function& known = source.functions[parsed.name];
        if (known.body.empty()) known = std::move(parsed);
      } else if (token_ == ".global" || token_ == ".const" || token_ == ".shared") {
        for (Variable& variable : declaration()) source.variables.push_back(variable);
      } else if (accept(".file")) {
        unsigned index = integer();
        std::string_view quoted = next();
        source.files[index] = quoted.substr(1, quoted.size() - 2);
      } else if (accept(".address_size")) {
        if (integer() != 64) fail("64-bit addresses");
      } else if (token_ == "{") {
        braces();  // debug sections
      } else {
        next();  // versions, targets and linkage change nothing here
      }
    }
    return source;
  }

  std::vector<Statement> scope() {
    std::vector<Statement> statements;
    expect("{");
    while (!accept("}")) {
      if (accept(".loc")) {
        location_.file = integer();
        location_.line = integer();
        skip_line();
      } else if (accept(".pragma")) {
        while (!accept(";")) next();
      } else if (!accept(";")) {
        statements.push_back(statement());
      }
    }
    return statements;
  }

 private:
  std::string_view text_, token_ = " ";
  size_t at_ = 0;
  Location location_;

  [[noreturn]] void fail(std::string_view wanted) const {
    size_t from = text_.rfind('\n', at_ ? at_ - 1 : 0) + 1;
    std::string line(text_.substr(from, text_.find('\n', at_) - from));
    throw Unsupported("cannot parse PTX: expected " + std::string(wanted) + " in: " + line);
  }

  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }

  void skip_past(std::string_view end) {
    size_t found = text_.find(end, at_);
    at_ = found == text_.npos ? text_.size() : found + end.size();
  }

  void skip_blanks() {
    while (true) {
      if (std::isspace(u8(peek())))
        at_++;
      else if (peek() == '/' && peek(1) == '/')
        skip_past("\n");
      else if (peek() == '/' && peek(1) == '*')
        skip_past("*/");
      else
        return;
    }
  }

  // Returns the current token and reads the one after it.
  std::string_view next() {
    if (token_.empty()) fail("more text");
    skip_blanks();
    size_t start = at_;
    if (in_word(peek())) {
      while (in_word(peek()) || (peek() == ':' && peek(1) == ':')) at_ += peek() == ':' ? 2 : 1;
    } else if (peek() == '"') {
      at_++;
      skip_past("\"");
    } else if (peek()) {
      at_++;
    }
    std::string_view previous = token_;
    token_ = text_.substr(start, at_ - start);
    return previous;
  }

  void skip_line() {
    skip_past("\n");
    next();
  }

  bool accept(std::string_view token) { return token_ == token && (next(), true); }

  void expect(std::string_view token) {
    if (!accept(token)) fail(token);
  }

  u64 integer() {
    Operand value = operand();
    if (value.kind != Operand::number) fail("a number");
    return literal_bits(value, Type::u64);
  }

  std::string_view braces() {
    const char* start = token_.data();
    for (int depth = 0;;) {
      std::string_view token = next();
      depth += (token == "{") - (token == "}");
      if (!depth) return {start, token.data() + 1};
    }
  }

  Operand group(Operand::Kind kind, std::string_view close) {
    Operand result;
    result.kind = kind;
    while (!accept(close)) {
      result.items.push_back(operand());
      if (token_ != close) expect(",");
    }
    return result;
  }

  Operand operand() {
    if (accept("{")) return group(Operand::vector, "}");
    if (accept("(")) return group(Operand::list, ")");
    if (accept("[")) return group(Operand::address, "]");
    Operand result;
    result.negated = accept("!") || accept("-");
    if (token_.empty() || !in_word(token_[0])) fail("an operand");
    result.text = next();
    if (is_digit(result.text[0])) result.kind = Operand::number;
    if (result.text == "generic" && accept("(")) result = group(Operand::list, ")");
    if (accept("+") || token_ == "-") result.offset = integer();
    if (!accept("|")) return result;
    Operand both;
    both.kind = Operand::pair;
    both.items = {result, operand()};
    return both;
  }

  Variable attributes() {
    Variable variable;
    std::string_view space = next();
    if (space == ".global")
      variable.space = Space::global;
    else if (space == ".shared")
      variable.space = Space::shared;
    else if (space == ".local")
      variable.space = Space::local;
    else if (space == ".param")
      variable.space = Space::param;
    else if (space == ".const")
      variable.space = Space::constant;
    else if (space != ".reg")
      fail("a state space");
    bool of_pointee = false;
    while (token_.starts_with('.')) {
      std::string_view word = next();
      if (word.starts_with(".ptr")) of_pointee = true;
      if (word.ends_with(".align")) {
        size_t alignment = integer();
        if (!of_pointee) variable.alignment = alignment;
      } else if (auto type = type_named(word.substr(1))) {
        variable.type = *type;
      } else if (!of_pointee) {
        fail("a scalar type");
      }
    }
    variable.alignment = std::max<size_t>({variable.alignment, bits(variable.type) / 8, 1});
    return variable;
  }

  static void flatten(const Operand& value, std::vector<Operand>& into) {
    if (value.kind != Operand::vector) return into.push_back(value);
    for (const Operand& item : value.items) flatten(item, into);
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if (accept("<")) {
      variable.numbered = integer();
      expect(">");
    }
    while (accept("[")) {
      variable.count *= token_ == "]" ? 0 : integer();
      expect("]");
    }
    if (accept("=")) {
      flatten(operand(), variable.initial);
      variable.count = std::max(variable.count, variable.initial.size());
    }
    return variable;
  }

  std::vector<Variable> declaration() {
    Variable common = attributes();
    std::vector<Variable> variables;
    do variables.push_back(declarator(common));
    while (accept(","));
    expect(";");
    return variables;
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> variables;
    if (!accept("(")) return variables;
    while (!accept(")")) {
      variables.push_back(declarator(attributes()));
      accept(",");
    }
    return variables;
  }

  size_t product() {
    size_t result = integer();
    while (accept(",")) result *= integer();
    return result;
  }

  Function function() {
    Function result;
    result.is_kernel = next() == ".entry";
    result.results = parameter_list();
    result.name = next();
    result.parameters = parameter_list();
    while (token_ != "{") {
      if (accept(";")) return result;
      if (accept(".reqntid"))
        result.required_threads = product();
      else if (accept(".maxntid"))
        result.most_threads = product();
      else if (next() == ".pragma")
        next(), expect(";");
    }
    result.body = braces();
    return result;
  }

  Statement statement() {
    Statement result;
    result.location = location_;
    if (token_ == "{") {
      result.kind = Statement::scope;
      result.children = scope();
      return result;
    }
    if (token_ == ".reg" || token_ == ".local" || token_ == ".shared" || token_ == ".param") {
      result.kind = Statement::declaration;
      result.variables = declaration();
      return result;
    }
    const char* start = token_.data();
    if (accept("@")) result.guard = operand();
    result.name = next();
    if (accept(":")) {
      result.kind = Statement::label;
      return result;
    }
    if (result.name == ".callprototype")
      while (token_ != ";") next();
    while (token_ != ";") {
      result.operands.push_back(operand());
      if (token_ != ";") expect(",");
    }
    result.text = {start, next().data()};
    return result;
  }
};

}  // namespace

Source parse_module(std::string_view text) { return Parser(text).module(); }
std::vector<Statement> parse_body(std::string_view body) { return Parser(body).scope(); }

u64 literal_bits(const Operand& number, Type type) {
  std::string text(number.text);
  char prefix = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : 0;
  char* end = nullptr;
  auto digits = [&](size_t from, int base) { return std::strtoull(&text[from], &end, base); };
  auto check = [&] {
    if (*end && *end != 'U') throw Unsupported("the literal " + text);
  };
  double real;
  if (prefix == 'f') {
    u32 single = digits(2, 16) ^ (u32(number.negated) << 31);
    check();
    return type == Type::f64 ? std::bit_cast<u64>(double(std::bit_cast<float>(single))) : single;
  } else if (prefix == 'd') {
    real = std::bit_cast<double>(u64(digits(2, 16)));
  } else if (text.find('.') != text.npos) {
    real = std::strtod(text.c_str(), &end);
  } else {
    u64 value = prefix == 'b' ? digits(2, 2) : digits(0, 0);
    check();
    return number.negated ? -value : value;
  }
  check();
  if (number.negated) real = -real;
  if (bits(type) < 32) throw Unsupported("a floating-point literal in a narrow type");
  return bits(type) == 64 ? std::bit_cast<u64>(real) : std::bit_cast<u32>(float(real));
}

}  // namespace ptx
