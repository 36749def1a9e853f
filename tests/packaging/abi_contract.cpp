// Runs the cases of every family, and checks what belongs to none.
#include "abi_contract.h"

bool messages_belong_to_their_thread() {
  gk_gemm(nullptr, nullptr, nullptr, 0, nullptr);
  const std::string mine = gk_last_error();
  std::string before, after;
  std::thread([&] {
    before = gk_last_error();
    gk_gemm_workspace_size(nullptr, nullptr, nullptr);
    after = gk_last_error();
  }).join();
  return before.empty() && !after.empty() && after != mine && mine == gk_last_error();
}

int main() {
  for (const auto run_case : cases) run_case();
  report(messages_belong_to_their_thread(), "each thread has a message of its own");
  report(calls_with_workspace > 0, "some call needed a workspace");
  printf("%d of %d checks hold\n", checks - failures, checks);
  return failures != 0;
}
