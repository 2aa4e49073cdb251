// SPDX-License-Identifier: BSD-2-Clause
// Every way of making a process. The parent has a receive posted throughout, and carries on afterwards.
#include <fcntl.h>
#include <grp.h>
#include <rdma/fi_cm.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "fabtests/fork/probes.hpp"
#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr int shell_status = 7;
constexpr const char* shell_command = "exit 7";
constexpr uid_t nobody = 65534;

template <void (*Fork)(const Context&, Client&)>
void around(const Context& context) {
  Client parent(context);
  parent.session.arm();
  Fork(context, parent);
  parent.session.converse();
}

void check_shell(int status) {
  require(WIFEXITED(status) && WEXITSTATUS(status) == shell_status, "the shell did not run to its end");
}

void reap_shell(pid_t pid) {
  int status = 0;
  check_errno(waitpid(pid, &status, 0), "waitpid");
  check_shell(status);
}

void by_fork(const Context& context, Client& parent) {
  in_child([&] { talk_as_child(context, parent.session); });
}

void by_system(const Context&, Client&) {
  check_shell(std::system(shell_command));
}

void by_popen(const Context&, Client& parent) {
  FILE* input = popen("read -r status; exit \"$status\"", "we");
  require(input != nullptr, "popen failed");
  parent.session.converse();
  std::fprintf(input, "%d\n", shell_status);
  check_shell(pclose(input));
}

void by_posix_spawn(const Context&, Client&) {
  const char* arguments[] = {"sh", "-c", shell_command, nullptr};
  pid_t pid = 0;
  check(-posix_spawn(&pid, "/bin/sh", nullptr, nullptr, const_cast<char**>(arguments), environ),
        "posix_spawn");
  reap_shell(pid);
}

void by_vfork(const Context&, Client&) {
  const pid_t pid = vfork();  // NOLINT(clang-analyzer-security.insecureAPI.vfork): it is what is tested
  if (pid == 0) {
    execl("/bin/sh", "sh", "-c", shell_command, nullptr);
    _exit(1);
  }
  check_errno(pid, "vfork");
  reap_shell(pid);
}

void grandchildren(const Context& context, Client& parent) {
  const auto talk = [&] { talk_as_child(context, parent.session); };
  in_child([&] {
    // One from a child that has not called libfabric, and one from a child that has.
    in_child(talk);
    talk();
    in_child(talk);
    if (context.inherit) parent.session.converse();
  });
}

// Takes every number that was open, as a daemon's log files and sockets would.
void reusing_descriptors(const Context& context, Client& parent) {
  in_child([&] {
    const int highest = std::ranges::max(open_descriptors());
    for (int fd = STDERR_FILENO + 1; fd <= highest; ++fd) close(fd);
    std::vector<std::pair<int, std::string>> ours;
    while (ours.empty() || ours.back().first < highest) {
      const auto fd =
          static_cast<int>(check_errno(memfd_create(std::to_string(ours.size()).c_str(), 0), "memfd_create"));
      ours.emplace_back(fd, descriptor_target(fd));
    }

    talk_as_child(context, parent.session);
    parent.session.close_endpoints();
    parent.session.buffer().close();
    parent.domain.close();
    for (const auto& [fd, target] : ours) {
      require(descriptor_target(fd) == target, "one of the child's own descriptors was closed or replaced");
      require(lseek(fd, 0, SEEK_END) == 0, "something was written to one of the child's own files");
    }
  });
}

void dropping_privileges(const Context& context, Client& parent) {
  if (geteuid() != 0) throw Skip("it needs root");
  in_child([&] {
    check_errno(setgroups(0, nullptr), "setgroups");
    check_errno(setgid(nobody), "setgid");
    check_errno(setuid(nobody), "setuid");
    talk_as_child(context, parent.session);
  });
}

// Without the handlers, nothing can fill the holes that an old kernel needs where memory is registered.
// So this child keeps away from inherited buffers.
void without_handlers(const Context& context, Client& parent, const Child::Fork& fork_call) {
  in_child(
      [&] {
        talk_afresh(context);
        Session(context, parent.domain).converse();
      },
      fork_call);
}

void by_underscore_fork([[maybe_unused]] const Context& context, [[maybe_unused]] Client& parent) {
#if __GLIBC_PREREQ(2, 34)
  without_handlers(context, parent, _Fork);
#else
  throw Skip("this C library has no _Fork");
#endif
}

void by_clone(const Context& context, Client& parent) {
  without_handlers(context, parent,
                   [] { return static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)); });
}

// Returns in the daemon, once the process that called it has gone.
using Detach = std::function<void()>;

void run_daemon(const std::function<void(const Detach&)>& body) {
  check_errno(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
  struct Report {
    char failure[256];
  };
  Child launcher([&](const Channel& channel) {
    Report report{};
    try {
      body([&] {
        check_errno(daemon(1, 1), "daemon");
        // It has left the process group, where the runner would find it.
        alarm(static_cast<unsigned>(3 * patience()));
        channel.await();
      });
    } catch (const std::exception& error) {
      std::snprintf(report.failure, sizeof report.failure, "daemon: %s", error.what());
    }
    channel.send(report);
  });
  launcher.join("launcher");
  if (!launcher.channel().readable()) launcher.channel().notify();
  const auto report = launcher.channel().receive<Report>(child_deadline());
  wait(nullptr);
  require(report.failure[0] == '\0', report.failure);
}

void daemonizing(const Context& context) {
  run_daemon([&](const Detach& detach) {
    Client opened(context);
    opened.session.arm();
    detach();
    talk_as_child(context, opened.session);
  });
}

// The kernel may free a dead process's port a moment after it is reaped.
void retry_while_in_use(const char* what, const std::function<int()>& call) {
  int result = 0;
  for (Deadline deadline; (result = call()) == -FI_EADDRINUSE;) deadline.pause(what);
  check(result, what);
}

void daemon_listens_again(const Context& context) {
  run_daemon([&](const Detach& detach) {
    const Domain domain(context.options);
    const Listener listener(domain);
    detach();
    retry_while_in_use("fi_listen", [&] { return fi_listen(listener.get()); });
    const Address address = listener.name();
    Child client([&](const Channel&) { connect_to(domain, address); });
    const Endpoint accepted = listener.accept();
    client.join("client");
  });
}

void daemon_takes_old_address(const Context& context) {
  run_daemon([&](const Detach& detach) {
    Client opened(context);
    Endpoint& endpoint = opened.session.endpoint();
    Address address = endpoint.name();
    detach();
    retry_while_in_use("fi_setname",
                       [&] { return fi_setname(&endpoint.get()->fid, address.bytes, address.size); });
    require(endpoint.name() == address, "the endpoint did not get its old address");
    opened.session.converse();
  });
}

// The child is PID 1 of a new namespace. The caller's later children and threads are ordinary again.
pid_t fork_as_pid_one() {
  const int own = open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);
  const pid_t pid = own >= 0 && unshare(CLONE_NEWPID) == 0 ? fork() : -1;
  const int error = errno;
  if (pid > 0) setns(own, CLONE_NEWPID);
  close(own);
  errno = error;
  return pid;
}

void same_pid(const Context& context) {
  if (!run_in_child([] { check_errno(unshare(CLONE_NEWPID), "unshare"); }).ok()) {
    throw Skip("it needs the right to make a PID namespace");
  }
  const auto as_parent = [&] {
    Client parent(context);
    const pid_t parents = getpid();
    parent.session.arm();
    const auto as_child = [&] {
      require(getpid() == parents, "the child does not have its parent's PID");
      talk_as_child(context, parent.session);
    };
    in_child(as_child, fork_as_pid_one);
    parent.session.converse();
  };
  in_child(as_parent, fork_as_pid_one);
}

volatile sig_atomic_t forks_from_handler = 0;

void fork_and_reap(int) {
  const int error = errno;
  const pid_t pid = fork();
  if (pid == 0) _exit(0);
  int status = -1;
  if (pid > 0) waitpid(pid, &status, 0);
  if (status == 0) forks_from_handler = forks_from_handler + 1;
  errno = error;
}

// As a crash handler that starts a debugger does. Most signals find this thread inside the provider.
void from_signal_handler(const Context& context, Client& parent) {
  std::signal(SIGALRM, fork_and_reap);
  for (int wanted = 1; wanted <= (context.full ? 100 : 8); ++wanted) {
    const itimerval soon{{0, 0}, {0, 2000}};
    check_errno(setitimer(ITIMER_REAL, &soon, nullptr), "setitimer");
    for (const Deadline deadline; forks_from_handler < wanted;) {
      for (int i = 0; i < 100; ++i) parent.session.endpoint().progress();
      require(!deadline.expired(), "a child of the signal handler failed");
    }
  }
}

constexpr Case cases[] = {
    {"kind/fork", on_any, around<by_fork>, "fork()"},
    {"kind/system", on_any, around<by_system>, "system()"},
    {"kind/popen", on_any, around<by_popen>, "popen(), with traffic while the command runs"},
    {"kind/posix_spawn", on_any, around<by_posix_spawn>, "posix_spawn()"},
    {"kind/vfork", on_any, around<by_vfork>, "vfork() and exec"},
    {"kind/grandchildren", on_any, around<grandchildren>,
     "grandchildren, before and after the child's first call"},
    {"kind/daemon", on_any, daemonizing, "daemon() after the device is open; the original process is gone"},
    {"kind/daemon-listens", on_msg | inherits, daemon_listens_again,
     "a daemon listens again on its inherited listener"},
    {"kind/daemon-keeps-address", on_rdm | inherits, daemon_takes_old_address,
     "a daemon gives its inherited endpoint the old address, and a peer that knew it carries on"},
    {"kind/reused-descriptors", on_any, around<reusing_descriptors>,
     "the child closes every descriptor and reuses the numbers, which are left alone"},
    {"kind/dropped-privileges", on_any, around<dropping_privileges>,
     "the child becomes an unprivileged user"},
    {"kind/_Fork", on_any, around<by_underscore_fork>, "_Fork(), which runs no handlers"},
    {"kind/clone", on_any, around<by_clone>, "the raw clone system call, which runs no handlers"},
    {"kind/same-pid", on_any, same_pid, "the child has its parent's PID, in a new PID namespace"},
    {"kind/signal-handler", on_any, around<from_signal_handler>,
     "fork() in a signal handler that interrupts a CQ read"},
};

}  // namespace

std::span<const Case> fork_kind_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
