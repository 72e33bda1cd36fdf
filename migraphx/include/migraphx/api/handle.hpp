// What the classes of migraphx.hpp are built from. It needs C++14.
#pragma once

#include <migraphx/migraphx.h>

#include <cstddef>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

namespace migraphx {
inline namespace api {

/// Orders overloads: the highest that fits wins.
template <int Level>
struct rank : rank<Level - 1> {};
template <>
struct rank<0> {};

/// Calls a function of the C API, and throws the reason if it fails.
template <class Function, class... Arguments>
void call(Function function, Arguments&&... arguments) {
  if (function(std::forward<Arguments>(arguments)...) != migraphx_status_success)
    throw std::runtime_error(ingot_migraphx_last_error());
}

/// The same for one that gives a result.
template <class Result, class Function, class... Arguments>
Result result_of_call(Function function, Arguments&&... arguments) {
  Result result{};
  call(function, &result, std::forward<Arguments>(arguments)...);
  return result;
}

template <class Object, class Function, class... Arguments>
Object* make(Function function, Arguments&&... arguments) {
  return result_of_call<Object*>(function, std::forward<Arguments>(arguments)...);
}

// How a class comes by its C handle: it destroys it, leaves it alone, or keeps its owner alive.
struct own {};
struct borrow {};
template <class Owner>
struct share {
  share(std::shared_ptr<Owner> owner) : owner_(std::move(owner)) {}

  template <class Part>
  std::shared_ptr<Part> alias(Part* part) const {
    return {owner_, part};
  }

 private:
  std::shared_ptr<Owner> owner_;
};

/// For each object of the C API, its class and its lifetime functions.
template <class Object>
struct handle_traits {};

#define INGOT_MIGRAPHX_TRAITS(name)                                        \
  struct name;                                                             \
  template <>                                                              \
  struct handle_traits<migraphx_##name> {                                  \
    using type = name;                                                     \
    static void destroy(const migraphx_##name* object) {                   \
      migraphx_##name##_destroy(const_cast<migraphx_##name*>(object));     \
    }                                                                      \
    static void assign(migraphx_##name* to, const migraphx_##name* from) { \
      call(migraphx_##name##_assign_to, to, from);                         \
    }                                                                      \
  };
INGOT_MIGRAPHX_OWNED_HANDLES(INGOT_MIGRAPHX_TRAITS)
#undef INGOT_MIGRAPHX_TRAITS

struct module;
struct context;
template <>
struct handle_traits<migraphx_module> {
  using type = module;
};
template <>
struct handle_traits<migraphx_context> {
  using type = context;
};

/// The class for an object of the C API, or for a pointer to one.
template <class Handle>
using as_handle = typename handle_traits<std::remove_cv_t<std::remove_pointer_t<Handle>>>::type;

/// Copies share the C object.
template <class Object>
class handle {
  using Plain = std::remove_const_t<Object>;

 public:
  using handle_type = Object;

  handle() = default;
  template <class Given, class Lifetime,
            class = std::enable_if_t<std::is_convertible<Given*, Object*>::value>>
  handle(Given* object, Lifetime lifetime) {
    set_handle(object, std::move(lifetime));
  }

  const std::shared_ptr<Object>& get_handle() const { return m_handle; }
  Object* get_handle_ptr() const { return m_handle.get(); }
  share<Object> share_handle() const { return m_handle; }
  void assign_to_handle(Plain* to) const { handle_traits<Plain>::assign(to, get_handle_ptr()); }

  void set_handle(Object* object, own) { m_handle.reset(object, handle_traits<Plain>::destroy); }
  void set_handle(Object* object, borrow) { m_handle = share<void>(nullptr).alias(object); }
  template <class Owner>
  void set_handle(Object* object, const share<Owner>& owner) {
    m_handle = owner.alias(object);
  }
  template <class Function, class... Arguments>
  void make_handle(Function create, Arguments&&... arguments) {
    set_handle(make<Plain>(create, std::forward<Arguments>(arguments)...), own());
  }

 protected:
  /// function(object, arguments...)
  template <class Function, class... Arguments>
  void tell(Function function, Arguments&&... arguments) const {
    call(function, get_handle_ptr(), std::forward<Arguments>(arguments)...);
  }
  /// function(&result, object, arguments...)
  template <class Result, class Function, class... Arguments>
  Result ask(Function function, Arguments&&... arguments) const {
    return result_of_call<Result>(function, get_handle_ptr(), std::forward<Arguments>(arguments)...);
  }
  /// The same, for a new object.
  template <class Made, class Function, class... Arguments>
  as_handle<Made> ask_for_new(Function function, Arguments&&... arguments) const {
    return {ask<Made*>(function, std::forward<Arguments>(arguments)...), own()};
  }
  /// The same, for an object that this one owns.
  template <class Part, class Function, class... Arguments>
  as_handle<Part> ask_for_part(Function function, Arguments&&... arguments) const {
    return {ask<Part*>(function, std::forward<Arguments>(arguments)...), share_handle()};
  }

  std::shared_ptr<Object> m_handle;
};

/// Walks anything that has `operator[]`, whose items may be temporaries.
template <class Array>
struct index_iterator {
  using reference = decltype(std::declval<const Array&>()[0]);
  using value_type = std::decay_t<reference>;
  using pointer = void;
  using difference_type = std::ptrdiff_t;
  using iterator_category = std::input_iterator_tag;

  reference operator*() const { return (*array)[index]; }
  index_iterator& operator+=(difference_type steps) { return *this = *this + steps; }
  index_iterator& operator-=(difference_type steps) { return *this += -steps; }
  index_iterator& operator++() { return *this += 1; }
  index_iterator& operator--() { return *this -= 1; }
  index_iterator operator++(int) { return std::exchange(*this, *this + 1); }
  index_iterator operator--(int) { return std::exchange(*this, *this + -1); }
  index_iterator operator+(difference_type steps) const { return {array, index + steps}; }
  difference_type operator-(const index_iterator& other) const { return index - other.index; }
  friend bool operator==(const index_iterator& a, const index_iterator& b) { return a.index == b.index; }
  friend bool operator!=(const index_iterator& a, const index_iterator& b) { return a.index != b.index; }

  const Array* array;
  std::size_t index;
};

/// Gives a class that has `size` and `operator[]` the rest of a container's reading members.
template <class Derived>
struct array_base {
  const Derived& derived() const { return static_cast<const Derived&>(*this); }
  bool empty() const { return derived().size() == 0; }
  decltype(auto) front() const { return derived()[0]; }
  decltype(auto) back() const { return derived()[derived().size() - 1]; }
  auto begin() const { return index_iterator<Derived>{&derived(), 0}; }
  auto end() const { return index_iterator<Derived>{&derived(), derived().size()}; }
};

}  // namespace api
}  // namespace migraphx
