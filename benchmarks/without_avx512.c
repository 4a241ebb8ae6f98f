/* Preloaded, it makes every library of a process see an AVX2 processor with no VNNI. ONNX Runtime has no setting for that.
   Linux traps CPUID for it, on processors that list cpuid_fault. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef int Sigaction(int, const struct sigaction *, struct sigaction *);
static Sigaction *real(void) { return (Sigaction *)dlsym(RTLD_NEXT, "sigaction"); }
static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *about, void *context) {
  greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (about->si_code != SI_KERNEL || *(unsigned short *)r[REG_RIP] != 0xA20F) abort();  /* A real fault. */
  unsigned leaf = r[REG_RAX], subleaf = r[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) b &= ~0xDC230000, c &= ~0x5842, d &= ~0x3C0010C;  /* AVX-512 and AMX */
  if (leaf == 7 && subleaf == 1) a = d = 0;  /* AVX-VNNI, bfloat16 and AVX10 */
  r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d, r[REG_RIP] += 2;
}

/* No other handler may take its place. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  return real()(number, number == SIGSEGV ? NULL : action, old);
}

sighandler_t signal(int number, sighandler_t handler) {
  struct sigaction old;
  return sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, &old) ? SIG_ERR : old.sa_handler;
}

__attribute__((constructor)) static void start(void) {
  real()(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) perror("CPUID cannot be trapped here"), exit(1);
}
