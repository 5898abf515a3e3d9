#pragma once

#include <string>

#include "judge/eval/result.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {

/// Ends a case with this verdict. Any other Error ends it with Verdict::error.
class Failure : public Error {
 public:
  Failure(Verdict verdict, const std::string& cause) : Error(cause), verdict_(verdict) {}

  [[nodiscard]] Verdict verdict() const { return verdict_; }

 private:
  Verdict verdict_;
};

/// The task's check failed on these results, though it runs on the reference's.
class RefusedResults : public Failure {
 public:
  explicit RefusedResults(const Error& cause)
      : Failure(Verdict::wrong, std::string("the task's check cannot take these results: ") + cause.what()) {}
};

/// Python raised NotImplementedError, or a fault that is as sure to come again: the code cannot do this case.
class Declined : public Failure {
 public:
  explicit Declined(const std::string& cause) : Failure(Verdict::error, cause) {}
};

/// A child process ended unasked.
class Crash : public Error {
 public:
  using Error::Error;
};

/// The process of one of a task's native roles did.
class RoleCrash : public Error {
 public:
  RoleCrash(const std::string& role, const Crash& crash)
      : Error("the task's own code crashed, in its " + role + ": " + crash.what()) {}
};

inline Verdict verdict_of(const std::exception& error) {
  const auto* failure = dynamic_cast<const Failure*>(&error);
  return failure == nullptr ? Verdict::error : failure->verdict();
}

/// Whether other jobs may have caused it. Libraries have no common way to say that they lacked memory, so
/// that is any crash, error or timeout, in the task's own code too.
inline bool may_come_from_crowding(const Error& error) {
  if (dynamic_cast<const Declined*>(&error) != nullptr ||
      dynamic_cast<const InvalidArgument*>(&error) != nullptr)
    return false;
  const Verdict verdict = verdict_of(error);
  return verdict == Verdict::error || verdict == Verdict::timeout || verdict == Verdict::invalid_reference ||
         dynamic_cast<const RefusedResults*>(&error) != nullptr;
}

}  // namespace nearlight::harness
