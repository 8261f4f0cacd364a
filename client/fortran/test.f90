! Run by tests/system/test_fortran.py. The model "pair" gives a + b and a - b, for rows of four.
! The first argument is a file whose model gives the index of each row's largest number.
program test
  use, intrinsic :: iso_c_binding
  use gpud
  implicit none
  type(gpud_client) :: client, nobody
  type(gpud_model) :: pair, best, absent, past
  type(gpud_state) :: running, branch
  real, target :: a(4, 3), b(4, 3), total(4, 3), difference(4, 5), misshapen(5, 3), row(4)
  real(c_double), target :: wide(4, 3), wide_total(4, 3)
  integer(c_int64_t), target :: indices(3)
  integer(c_int64_t) :: version
  real, pointer :: shared(:, :)
  type(c_ptr) :: buffer
  character(500) :: message, path
  integer :: i, stat, wrong

  a = reshape([(real(i), i=1, 12)], shape(a))
  b = a(4:1:-1, :)*3
  call gpud_connect(client, timeout=300.0)
  call gpud_model_open(client, "pair      ", pair)

  difference = 99
  call gpud_infer(pair, [gpud_tensor(b, "b"), gpud_tensor(a, "a")], &
                  [gpud_tensor(difference, "difference"), gpud_tensor(total, "sum")], &
                  version=version, priority=gpud_priority_high)
  call expect(all(total == a + b) .and. all(difference(:, :3) == a - b), "outputs by name")
  call expect(all(difference(:, 4:) == 99) .and. version == 1, "spare rows, and the version")

  wide = a
  call gpud_infer(pair, [gpud_tensor(wide), gpud_tensor(b)], [gpud_tensor(wide_total)])
  call expect(all(wide_total == a + b), "double precision")
  call gpud_infer(pair, [gpud_tensor(a(:, :0)), gpud_tensor(wide(:, :0))], &
                  [gpud_tensor(total(:, :0))])

  wrong = 0
  !$omp parallel do num_threads(4) private(row) reduction(+:wrong)
  do i = 0, 299
    call gpud_infer(pair, [gpud_tensor(a(:, mod(i, 3) + 1), "a"), gpud_tensor(wide(:, 1), "b")], &
                    [gpud_tensor(row)])
    if (any(row /= a(:, mod(i, 3) + 1) + a(:, 1))) wrong = wrong + 1
  end do
  call expect(wrong == 0, "single examples from threads")

  call gpud_buffer_alloc(client, c_sizeof(a), buffer)
  call c_f_pointer(buffer, shared, shape(a))
  call gpud_infer(pair, [gpud_tensor(a), gpud_tensor(a)], [gpud_tensor(shared)])
  call expect(all(shared == 2*a), "a buffer")
  call gpud_buffer_free(client, buffer)

  call get_command_argument(1, path)
  call gpud_load_file(client, "best", path, precision="fp32")
  call gpud_model_open(client, "best", best)
  call gpud_infer(best, [gpud_tensor(a)], [gpud_tensor(indices)])
  call expect(all(indices == 3), "a loaded model with integers")

  call gpud_infer(best, a(:, 1:3:2), row, stat=stat, errmsg=message)
  call expect_failure(gpud_invalid, "output 1: expected int64, got float32")
  call infer_pair(gpud_tensor(a), gpud_tensor(misshapen))
  call expect_failure(gpud_invalid, "output 1: expected an array of shape (4, 3)")
  call infer_pair(gpud_tensor(a(:, 1:3:2)), gpud_tensor(total))
  call expect_failure(gpud_invalid, "input 1: it is not contiguous")
  call infer_pair(gpud_tensor(a, "c"), gpud_tensor(total))
  call expect_failure(gpud_invalid, "got 'c'")
  wide(1, 1) = 1d300
  call infer_pair(gpud_tensor(wide), gpud_tensor(total))
  call expect_failure(gpud_invalid, "too large for float32")
  call gpud_model_open(client, "piar", absent, stat=stat, errmsg=message)
  call expect_failure(gpud_not_found, "'pair'")
  call gpud_connect(nobody, trim(path)//".sock", wait=0.1, stat=stat, errmsg=message)
  call expect_failure(gpud_unavailable, ".onnx.sock")

  call gpud_snapshot(client, "past", "pair")
  call gpud_model_open(client, "past", past)
  call gpud_state_open(past, ["sum"], ["a"], running, rows=3)
  call gpud_state_open(past, ["sum"], ["a"], branch, rows=3)
  do i = 1, 3
    call gpud_infer(past, [gpud_tensor(b, "b")], [gpud_tensor(total, "difference")], &
                    state=running, seed=1_c_int64_t)
  end do
  call gpud_state_copy(branch, running)
  call gpud_state_reset(running)
  call gpud_state_read(branch, gpud_tensor(wide_total, "a"))
  call expect(all(total == b) .and. all(wide_total == 3*b), "a state and its copy")
  call gpud_state_read(running, gpud_tensor(total, "a"))
  call expect(all(total == 0), "a state that was reset")
  call gpud_state_close(running)

  call gpud_model_close(pair)
  call gpud_close(client)
  print "(a)", "passed"
  call gpud_infer(pair, a, total) ! Without `stat`, this stops the program.

contains

  subroutine expect(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (.not. holds) error stop "wrong: "//what
  end subroutine

  subroutine expect_failure(status, words)
    integer, intent(in) :: status
    character(*), intent(in) :: words
    call expect(stat == status .and. index(message, words) > 0, words//" / "//trim(message))
    message = ""
  end subroutine

  subroutine infer_pair(first, output)
    type(gpud_tensor), intent(in) :: first, output
    call gpud_infer(pair, [first, gpud_tensor(b)], [output], stat=stat, errmsg=message)
  end subroutine
end program
