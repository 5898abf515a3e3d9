#pragma once

#include "base/process.hpp"

namespace nearlight::harness {

/// Lets several processes build and check side by side, while one that times has the machine to itself. They
/// inherit it through `fork`. One that ends, however it ends, gives up its place.
class Turns {
 public:
  Turns();

  /// Before a process does anything that could disturb another's times. Waits until nobody wants to time.
  void join() const;

  /// Waits until all have left, since a process that ends may disturb a time too.
  void leave() const;

  /// While it lives, all the others wait. Without `turns` it does nothing.
  class Alone {
   public:
    explicit Alone(const Turns* turns);
    ~Alone();
    Alone(const Alone&) = delete;
    Alone& operator=(const Alone&) = delete;

   private:
    const Turns* turns_;
  };

 private:
  FileDescriptor locks_;
};

}  // namespace nearlight::harness
