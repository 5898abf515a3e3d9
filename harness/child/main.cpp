#include <cstdio>

#include "child/child.hpp"

int main(int argc, char** argv) {
  if (argc == 2) return nearlight_child_main(argv[1], nullptr);
  std::fputs("nearlight starts this program; it is of no use by itself\n", stderr);
  return 2;
}
