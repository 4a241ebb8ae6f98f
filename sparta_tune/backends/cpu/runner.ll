
; Every object file can run a list of kernels, so that a serving process needs no compiler for that.
; Both functions follow TVM's calling convention, in which an argument is { type, value }, and type 1 is an
; integer.

; Gives the kernel's own address.
define i32 @__tvm_ffi_address(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %address = ptrtoint ptr @__tvm_ffi_kernel to i64
  %integer = insertvalue { i64, i64 } { i64 1, i64 poison }, i64 %address, 1
  store { i64, i64 } %integer, ptr %result
  ret i32 0
}

; Argument 0 is the address of a table of int64, and the others are bases. The table has, for each step, its
; kernel's address, its number of arguments, and three numbers for each: its type, the position of a base,
; and what to add to that. A kernel's address of 0 ends it.
define i32 @__tvm_ffi_run(ptr %self, ptr %bases, i32 %given, ptr %result) {
start:
  %first = getelementptr { i64, i64 }, ptr %bases, i64 0, i32 1
  %table = load ptr, ptr %first
  br label %step
step:
  %head = phi ptr [%table, %start], [%next, %call]
  %kernel = load ptr, ptr %head
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %end, label %open
open:
  %count_at = getelementptr i64, ptr %head, i64 1
  %count = load i64, ptr %count_at
  %entries = getelementptr i64, ptr %head, i64 2
  %stack = call ptr @llvm.stacksave.p0()
  %arguments = alloca { i64, i64 }, i64 %count
  br label %argument
argument:
  %i = phi i64 [0, %open], [%more, %argument]
  %entry_at = getelementptr { i64, i64, i64 }, ptr %entries, i64 %i
  %entry = load { i64, i64, i64 }, ptr %entry_at
  %type = extractvalue { i64, i64, i64 } %entry, 0
  %position = extractvalue { i64, i64, i64 } %entry, 1
  %added = extractvalue { i64, i64, i64 } %entry, 2
  %base_at = getelementptr { i64, i64 }, ptr %bases, i64 %position, i32 1
  %base = load i64, ptr %base_at
  %value = add i64 %base, %added
  %typed = insertvalue { i64, i64 } poison, i64 %type, 0
  %whole = insertvalue { i64, i64 } %typed, i64 %value, 1
  %to = getelementptr { i64, i64 }, ptr %arguments, i64 %i
  store { i64, i64 } %whole, ptr %to
  %more = add i64 %i, 1
  %is_last = icmp eq i64 %more, %count
  br i1 %is_last, label %call, label %argument
call:
  %narrow = trunc i64 %count to i32
  %status = call i32 %kernel(ptr null, ptr %arguments, i32 %narrow, ptr %result)
  call void @llvm.stackrestore.p0(ptr %stack)
  %next = getelementptr { i64, i64, i64 }, ptr %entries, i64 %count
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %step, label %end
end:
  %outcome = phi i32 [0, %step], [%status, %call]
  ret i32 %outcome
}
