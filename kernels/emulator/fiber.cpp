// For x86-64 System V.
asm(R"(
  .text
  .globl es_switch_stack
  .hidden es_switch_stack
  .type es_switch_stack, @function
es_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size es_switch_stack, .-es_switch_stack
)");
