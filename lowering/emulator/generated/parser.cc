// Turns a kernel's statements into steps, and checks them on the way.
#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "emulator/generated/function.h"

namespace emulator::generated {
namespace {

constexpr int64_t kCoreBytes = 192 << 10;

struct Value {
  Type type;
  size_t number = 0;
  size_t first_lane = 0;  // Of a tensor, or of a buffer in the core's own memory.
  Origins origins = {};
  std::string_view made_by = {};
  const Value* source = nullptr;  // Its first operand.
  int64_t literal = 0;            // A constant's bits.
};

// An entry of a list, which is a value or a number.
struct Index {
  int64_t operator()(const Core& core) const { return is_value ? core.scalars[number] : number; }
  bool is(int64_t literal) const { return !is_value && number == literal; }

  bool is_value;
  int64_t number;
};

// Tiles are left alone in a dry run.
template <class Work>
Step on_tiles(Work work) {
  return [work](Core& core) {
    if (!core.is_dry_run) work(core);
  };
}

Step assignment(const Value& to, const Value& from) {
  return on_tiles([to = to.first_lane, from = from.first_lane, size = to.type.size()](Core& core) {
    std::memmove(core.lanes + to, core.lanes + from, size * sizeof(Lane));
  });
}

void run(const std::vector<Step>& steps, Core& core) {
  for (const Step& step : steps) step(core);
}

}  // namespace

class Parser {
 public:
  Parser(std::string_view text, Function& function) : rest_(text), function_(function) {}

  void parse() {
    const Statement head = next();
    head.require(head.name == "func.func" && head.words.size() == 1, "it is no function");
    function_.name = head.words[0].substr(1);
    Statement line = next();
    for (; line.name.empty(); line = next()) {
      function_.parameters_.push_back(line.types.at(0));
      define(line.operands.at(0), line.types[0], line);
    }
    for (const char* attribute : {"SyncBlockLockArgIdx = 0", "WorkspaceArgIdx = 1",
                                  "global_kernel = \"local\"", "mix_mode = \"aiv\""}) {
      line.require(line.text.find(attribute) != line.text.npos, "an attribute is missing");
    }
    line.require(function_.parameters_.size() >= 8, "the lock, workspace or grid is missing");
    function_.body_ = block();
  }

 private:
  Statement next() {
    const size_t end = rest_.find('\n');
    if (end == rest_.npos) throw std::runtime_error("the kernel ends early");
    return Statement(std::exchange(rest_, rest_.substr(end + 1)).substr(0, end));
  }

  Value& define(std::string_view name, const Type& type, const Statement& statement) {
    Value value{type, function_.value_count_++, function_.lane_count_, {}, statement.name};
    if (type.kind == Type::kTensor &&
        !std::count(type.shape.begin(), type.shape.end(), Type::kDynamic)) {
      statement.require(type.size() * bit_width(type.element) <= 8 * kCoreBytes, "ub overflow");
      function_.lane_count_ += type.size();
    }
    const auto [entry, is_new] = values_.emplace(name, value);
    statement.require(is_new, "a value is defined twice");
    visible_.push_back(name);
    return entry->second;
  }

  // Its origins are those of all the operands.
  Value& result(const Statement& statement, const Type& type) {
    Value& value = define(statement.results.at(0), type, statement);
    for (size_t i = statement.operands.size(); i-- > 0;) {
      const auto found = values_.find(statement.operands[i]);
      if (found != values_.end()) value.origins |= (value.source = &found->second)->origins;
    }
    return value;
  }

  Value& named(std::string_view name, const Statement& statement) {
    const auto found = values_.find(name);
    statement.require(found != values_.end(), "it reads a value that is not defined there");
    return found->second;
  }

  Value& operand(const Statement& statement, size_t i, const Type& type) {
    Value& value = named(statement.operands.at(i), statement);
    statement.require(value.type == type, "an operand has another type");
    return value;
  }

  std::vector<Index> list(const Statement& statement, size_t i) {
    std::vector<Index> entries;
    for (const std::string_view word : statement.lists.at(i)) {
      if (word[0] != '%') {
        entries.push_back({false, std::stoll(std::string(word))});
        continue;
      }
      const Value& value = named(word, statement);
      statement.require(value.type == Type{Type::kScalar, Element::kIndex}, "it needs an index");
      entries.push_back({true, static_cast<int64_t>(value.number)});
    }
    return entries;
  }

  // Up to the closing brace. What it yields is left in `yielded_`.
  std::vector<Step> block() {
    std::vector<Step> steps;
    const size_t outer = visible_.size();
    std::vector<Value> yielded;
    for (Statement each = next(); each.name != "}"; each = next()) {
      if (each.name == "scf.yield") {
        for (size_t i = 0; i < each.types.size(); ++i)
          yielded.push_back(operand(each, i, each.types[i]));
      } else if (Step step = statement(each)) {
        steps.push_back(std::move(step));
      }
    }
    for (; visible_.size() > outer; visible_.pop_back()) values_.erase(visible_.back());
    yielded_ = std::move(yielded);
    return steps;
  }

  Step statement(const Statement& each) {
    using Method = Step (Parser::*)(const Statement&);
    static const auto& methods = *new std::unordered_map<std::string_view, Method>{
        {"arith.constant", &Parser::constant},
        {"linalg.fill", &Parser::fill},
        {"linalg.generic", &Parser::arange},
        {"linalg.broadcast", &Parser::broadcast},
        {"linalg.reduce", &Parser::reduce},
        {"tensor.empty", &Parser::empty},
        {"tensor.extract", &Parser::extract},
        {"hivm.hir.pointer_cast", &Parser::pointer_cast},
        {"memref.reinterpret_cast", &Parser::copy},
        {"scf.for", &Parser::loop},
        {"scf.if", &Parser::branch},
    };
    if (each.name == "return") return nullptr;
    const auto found = methods.find(each.name);
    return found == methods.end() ? arithmetic(each) : (this->*found->second)(each);
  }

  Step constant(const Statement& each) {
    const Type type = each.types.empty() ? Type{Type::kScalar, Element::kI1} : each.types[0];
    const std::string text(each.words.at(0));
    int64_t bits = text == "true";
    if (type.element == Element::kF32 && text.rfind("0x", 0) != 0) {
      const float number = std::strtof(text.c_str(), nullptr);
      std::memcpy(&bits, &number, sizeof number);
    } else if (type.element != Element::kI1) {
      bits = std::stoll(text, nullptr, 0);
    }
    Value& value = result(each, type);
    return [i = value.number, bits = value.literal = bits](Core& core) { core.scalars[i] = bits; };
  }

  Step arithmetic(const Statement& each) {
    each.require(!each.types.empty() && each.operands.size() - 1 < 3, "no such operation");
    Type type = each.types.back();
    std::array<const Value*, 3> in;
    for (size_t i = 0; i < in.size(); ++i) {
      const bool is_choice = each.name == "arith.select" && (i > 0 || type.kind == Type::kTensor);
      const Type expected = is_choice ? each.types[i > 0 ? each.types.size() - 1 : 0]
                            : each.name == "arith.select" ? Type{Type::kScalar, Element::kI1}
                                                          : each.types[0];
      in[i] = i < each.operands.size() ? &operand(each, i, expected) : in[0];
    }
    if (each.name.substr(0, 9) == "arith.cmp") type.element = Element::kI1;
    each.require(in[0]->type.shape == type.shape, "the shapes differ");
    const Value& out = result(each, type);
    if (type.kind == Type::kScalar) {
      return [function = scalar_function(each, in[0]->type.element, type.element), to = out.number,
              a = in[0]->number, b = in[1]->number, c = in[2]->number,
              element = type.element](Core& core) {
        std::vector<int64_t>& scalars = core.scalars;
        scalars[to] = wrap(function(scalars[a], scalars[b], scalars[c]), element);
      };
    }
    const auto is_fill = [](const Value* value) { return value->made_by == "linalg.fill"; };
    each.require(each.name.substr(0, 8) != "arith.sh" || is_fill(in[1]),
                 "it would be a scalar loop");
    each.require(
        each.name != "arith.divf" || !is_fill(in[0]) || in[0]->source->literal != 0x3F800000,
        "the compiler would turn a product with this into a quotient");
    // CANN 8.5 drops a cast that is undone at once.
    if (each.name == "arith.extf" && in[0]->made_by == "arith.truncf") {
      return assignment(out, *in[0]->source);
    }
    return on_tiles([function = tile_function(each, in[0]->type.element, type.element),
                     to = out.first_lane, a = in[0]->first_lane, b = in[1]->first_lane,
                     c = in[2]->first_lane, size = type.size()](Core& core) {
      function(core.lanes + to, core.lanes + a, core.lanes + b, core.lanes + c, size);
    });
  }

  Step empty(const Statement& each) {
    Type type = each.types.at(0);
    const size_t lanes = function_.lane_count_;
    result(each, type);
    function_.lane_count_ = lanes;  // Nothing reads it.
    return nullptr;
  }

  Step fill(const Statement& each) {
    const Type& type = each.types.back();
    const size_t scalar = operand(each, 0, {Type::kScalar, type.element}).number;
    operand(each, 1, type);
    return on_tiles([scalar, to = result(each, type).first_lane, size = type.size()](Core& core) {
      std::fill_n(core.lanes + to, size, core.scalars[scalar]);
    });
  }

  void expect(std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      const Statement each = next();
      each.require(each.name == name, "it is not what should come here");
    }
  }

  Step arange(const Statement& each) {
    const Type& type = each.types.at(0);
    each.require(type.shape.size() == 1 && type.element == Element::kI32, "it is no arange");
    expect({"bb0", "linalg.index", "arith.index_cast", "linalg.yield", "}"});
    return on_tiles([to = result(each, type).first_lane, size = type.size()](Core& core) {
      for (int64_t i = 0; i < size; ++i) core.lanes[to + i] = i;
    });
  }

  // For a matrix and a vector that lacks one of its axes: how far one step moves in the vector.
  std::pair<int64_t, int64_t> steps_in_vector(const Statement& each, const Type& matrix,
                                              const Type& vector) {
    const int64_t axis = list(each, 0).at(0).number, rank = matrix.shape.size();
    each.require(0 <= axis && axis < rank && rank <= 2, "a tile has at most two axes");
    Type expected = matrix;
    expected.shape.erase(expected.shape.begin() + axis);
    each.require(vector == expected && matrix.element != Element::kI1, "the types do not agree");
    return axis == rank - 1 ? std::pair(1, 0) : std::pair(0, 1);
  }

  Step broadcast(const Statement& each) {
    const Type& type = each.types.at(1);
    const size_t from = operand(each, 0, each.types[0]).first_lane;
    return on_tiles([from, steps = steps_in_vector(each, type, each.types[0]), type,
                     to = result(each, type).first_lane](Core& core) {
      const int64_t columns = type.shape.back();
      for (int64_t row = 0; row < type.size() / columns; ++row) {
        Lane* const target = core.lanes + to + row * columns;
        steps.first ? std::fill_n(target, columns, core.lanes[from + row])
                    : std::copy_n(core.lanes + from, columns, target);
      }
    });
  }

  // It halves the reduced axis again and again, as the device library does.
  Step reduce(const Statement& each) {
    const Type &type = each.types.at(0), &kept = each.types.at(1);
    const Value &terms = operand(each, 0, type), &initial = operand(each, 1, kept);
    const TileFunction combine = tile_function(next(), type.element, type.element);
    expect({"linalg.yield", "}"});
    const bool along_rows = steps_in_vector(each, type, kept).first;
    return on_tiles([=, from = terms.first_lane, start = initial.first_lane, width = kept.size(),
                     to = result(each, kept).first_lane](Core& core) {
      int64_t count = type.size() / width;
      std::vector<Lane> left(type.size()), half(type.size());
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < width; ++j) {
          left[i * width + j] = core.lanes[from + (along_rows ? j * count + i : i * width + j)];
        }
      }
      for (; count > 1; count -= count / 2) {
        const Lane* const upper = &left[(count - count / 2) * width];
        combine(half.data(), left.data(), upper, upper, count / 2 * width);
        std::copy_n(half.data(), count / 2 * width, left.data());
      }
      combine(core.lanes + to, core.lanes + start, left.data(), left.data(), width);
    });
  }

  Step extract(const Statement& each) {
    const Type& type = each.types.at(0);
    each.require(type.element != Element::kI1 && type.shape.size() < 2, "it takes no such tile");
    const std::vector<Index> index = list(each, 0);
    return on_tiles([index, type, from = operand(each, 0, type).first_lane,
                     to = result(each, {Type::kScalar, type.element}).number](Core& core) {
      const int64_t i = index.empty() ? 0 : index[0](core);
      if (i < 0 || i >= type.size()) device_fault("an element is outside its tile");
      core.scalars[to] = wrap(core.lanes[from + i], type.element);
    });
  }

  Step pointer_cast(const Statement& each) {
    const size_t from = operand(each, 0, {Type::kScalar, Element::kI64}).number;
    const Statement mark = next();
    mark.require(mark.text.find("address_space<gm>") != mark.text.npos, "it must be marked");
    return [from, to = result(each, each.types.at(0)).number](Core& core) {
      core.scalars[to] = core.scalars[from];
    };
  }

  // The sizes of a view that starts in the corner of a tile.
  std::vector<Index> corner(const Statement& each, std::string_view name, std::string_view of) {
    each.require(each.name == name && each.operands.at(0) == of, "it is not what should come here");
    for (const Index offset : list(each, 0)) each.require(offset.is(0), "it must start at 0");
    for (const Index stride : list(each, 2)) each.require(stride.is(1), "it must have no gaps");
    return list(each, 1);
  }

  // A view of device memory, and the copy into it or out of it.
  Step copy(const Statement& cast) {
    const Type tile{Type::kTensor, cast.types.at(1).element, cast.types[1].shape};
    const size_t pointer = operand(cast, 0, {Type::kMemref, tile.element, {Type::kDynamic}}).number;
    const std::vector<Index> offset = list(cast, 0), strides = list(cast, 2);
    const Statement view = next(), third = next();
    const std::vector<Index> sizes = corner(view, "memref.subview", cast.results.at(0));
    const int64_t bytes = bit_width(tile.element) / 8, number = function_.copy_count_++;
    cast.require(!sizes.empty() && sizes.size() <= 2 && tile.shape.size() == sizes.size() &&
                     strides.size() == sizes.size() && offset.size() == 1 && bytes > 0 &&
                     number < static_cast<int64_t>(Origins().size()),
                 "the view is malformed");
    cast.require(strides.back().is(1), "it would be a scalar loop");
    cast.require(sizes.size() == 1 || tile.shape[1] * bytes % 32 == 0, "its rows are not aligned");
    const auto window = [=](const Core& core) {
      const uintptr_t address = core.scalars[pointer] + offset[0](core) * bytes;
      return Window{address, bytes, sizes.size() == 2 ? sizes[0](core) : 1, sizes.back()(core),
                    strides[0](core)};
    };
    const auto has_same_sizes = [&](const Statement& each) {
      each.require(each.lists.at(1) == view.lists[1], "the two ends of a copy differ in size");
    };

    if (third.name == "tensor.extract_slice") {
      const Value& value = operand(third, 0, tile);
      corner(third, third.name, third.operands[0]);
      has_same_sizes(third);
      const Statement store = next();
      store.require(store.name == "bufferization.materialize_in_destination" &&
                        store.operands == std::vector{third.results.at(0), view.results.at(0)},
                    "it is not the store that should come here");
      return [=, from = value.first_lane, origins = value.origins](Core& core) {
        core.store(number, window(core), tile, core.lanes + from, origins);
      };
    }
    const Statement target = next(), move = next(), last = next();
    third.require(third.name == "memref.alloc" && third.types.at(0).shape == tile.shape,
                  "it is not the buffer that should come here");
    corner(target, "memref.subview", third.results.at(0));
    has_same_sizes(target);
    move.require(move.name == "memref.copy" && last.name == "bufferization.to_tensor" &&
                     move.operands == std::vector{view.results.at(0), target.results.at(0)} &&
                     last.operands == third.results,
                 "it is not the load that should come here");
    Value& loaded = result(last, tile);
    loaded.origins.set(number);
    return [=, to = loaded.first_lane](Core& core) {
      core.load(number, window(core), tile, core.lanes + to);
    };
  }

  Step loop(const Statement& each) {
    const Type index{Type::kScalar, Element::kIndex};
    const size_t counter = define(each.operands.at(0), index, each).number;
    const size_t start = operand(each, 1, index).number, stop = operand(each, 2, index).number,
                 stride = operand(each, 3, index).number;
    std::vector<Step> before, after;
    std::vector<Value> carries;
    for (size_t i = 0; i < each.types.size(); ++i) {
      const Value& initial = operand(each, 5 + 2 * i, each.types[i]);
      each.require(initial.type.kind == Type::kTensor, "it carries no tile");
      Value& carry = define(each.operands[4 + 2 * i], initial.type, each);
      carry.origins = initial.origins;
      before.push_back(assignment(carries.emplace_back(carry), initial));
    }
    std::vector<Step> body = block();
    each.require(yielded_.size() == carries.size(), "it yields another number of values");
    Origins origins;
    for (const Value& value : yielded_) origins |= value.origins;
    for (size_t i = 0; i < carries.size(); ++i) {
      each.require(yielded_[i].type == carries[i].type, "it yields another type");
      Value& value = define(each.results.at(i), carries[i].type, each);
      value.origins = origins;
      before.push_back(assignment(value, carries[i]));
      body.push_back(assignment(value, yielded_[i]));
      after.push_back(assignment(carries[i], value));
    }
    return [=](Core& core) {
      if (core.scalars[stride] <= 0) device_fault("a loop does not advance");
      run(before, core);
      int64_t& i = core.scalars[counter];
      for (i = core.scalars[start]; i < core.scalars[stop]; i += core.scalars[stride]) {
        run(body, core);
        run(after, core);
      }
    };
  }

  Step branch(const Statement& each) {
    const size_t condition = operand(each, 0, {Type::kScalar, Element::kI1}).number;
    return [condition, body = block()](Core& core) {
      if (core.scalars[condition]) run(body, core);
    };
  }

  std::string_view rest_;
  Function& function_;
  std::unordered_map<std::string_view, Value> values_;
  std::vector<std::string_view> visible_;  // In the order of their definitions.
  std::vector<Value> yielded_;
};

Function::Function(std::string_view text) { Parser(text, *this).parse(); }

}  // namespace emulator::generated
