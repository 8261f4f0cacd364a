! Runs ONNX models on a GPU that the gpud daemon owns. Compile gpud_c.f90 first, and link libgpud.
!
! Axes are in the opposite order to ONNX's, so the batch comes last and nothing is transposed.
! Threads may share a client and its models. As with ALLOCATE, a failure sets `stat` and `errmsg`,
! or stops the program if there is no `stat`. Times are in seconds.
module gpud
  use, intrinsic :: iso_c_binding
  use gpud_c
  implicit none
  private
  public :: gpud_connect, gpud_close, gpud_load_file, gpud_model_open, gpud_model_close
  public :: gpud_infer, gpud_buffer_alloc, gpud_buffer_free, gpud_snapshot
  public :: gpud_state_open, gpud_state_close, gpud_state_reset, gpud_state_read, gpud_state_copy

  integer, parameter, public :: gpud_ok = 0, gpud_invalid = 1, gpud_not_found = 2, &
    gpud_unsupported = 3, gpud_no_memory = 4, gpud_busy = 5, gpud_timeout = 6, &
    gpud_cancelled = 7, gpud_unavailable = 8, gpud_denied = 9, gpud_internal = 10, gpud_lost = 11
  integer, parameter, public :: gpud_priority_low = -1, gpud_priority_high = 1

  integer(c_int), parameter :: float32 = 1, uint8 = 2, int8 = 3, int16 = 5, int32 = 6, int64 = 7, &
    bool = 9, float64 = 11

  type, public :: gpud_client
    type(c_ptr) :: handle = c_null_ptr
  end type

  type, public :: gpud_model
    type(c_ptr) :: handle = c_null_ptr
  end type

  type, public :: gpud_state
    type(c_ptr) :: handle = c_null_ptr
    type(gpud_model), private :: model
  end type

  ! Refers to an array that is contiguous and is a TARGET or a POINTER. Without a name, it is the
  ! model's input or output at its own position.
  type, public :: gpud_tensor
    private
    type(c_tensor) :: c
    character(256) :: name = ""
    logical :: is_contiguous = .true.
  end type

  interface gpud_tensor
    module procedure tensor_of_real32, tensor_of_real64, tensor_of_int8, tensor_of_int16, &
      tensor_of_int32, tensor_of_int64, tensor_of_bool
  end interface

  interface gpud_infer
    module procedure infer_tensors, infer_real32, infer_real64
  end interface

  ! The single-precision copy of a double-precision array, for a model that has float32 there.
  type :: narrowed
    real(c_float), allocatable :: values(:)
  end type

contains

  ! ---- Clients and models ----

  ! `wait` is how long to go on trying while no daemon answers.
  subroutine gpud_connect(client, server, timeout, token, wait, stat, errmsg)
    type(gpud_client), intent(out) :: client
    character(*), intent(in), optional :: server, token
    real, intent(in), optional :: timeout, wait
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    character(:, c_char), allocatable, target :: server_text, token_text
    type(c_connect_options) :: options
    type(c_ptr) :: address
    type(c_error) :: err
    integer(c_int64_t) :: start, now, ticks_per_second
    options = c_connect_options(int(c_sizeof(options)), 0, microseconds(timeout))
    call optional_text(server, server_text, address)
    call optional_text(token, token_text, options%token)
    call system_clock(start, ticks_per_second)
    do
      err%status = c_connect(address, options, client%handle, err)
      if (all(err%status /= [gpud_unavailable, gpud_timeout]) .or. .not. present(wait)) exit
      call system_clock(now)
      if (real(now - start) >= wait*real(ticks_per_second)) exit
      if (c_usleep(50000) /= 0) cycle
    end do
    call report(err, stat, errmsg)
  end subroutine

  ! Also closes the client's models and frees its buffers.
  subroutine gpud_close(client)
    type(gpud_client), intent(inout) :: client
    call c_close(client%handle)
    client%handle = c_null_ptr
  end subroutine

  subroutine gpud_load_file(client, name, path, precision, stat, errmsg, result_cache, reproducible)
    type(gpud_client), intent(in) :: client
    character(*), intent(in) :: name, path
    character(*), intent(in), optional :: precision
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    integer(c_int64_t), intent(in), optional :: result_cache
    logical, intent(in), optional :: reproducible
    character(:, c_char), allocatable, target :: precision_text
    type(c_load_options) :: options
    type(c_error) :: err
    options%size = int(c_sizeof(options))
    call optional_text(precision, precision_text, options%precision)
    if (present(result_cache)) options%result_cache = result_cache
    if (present(reproducible)) options%flags = merge(2, 0, reproducible)
    err%status = c_load_file(client%handle, to_c(name), to_c(path), options, c_null_ptr, err)
    call report(err, stat, errmsg)
  end subroutine

  ! Copies a version of `original`, by default the newest, to `name`.
  subroutine gpud_snapshot(client, name, original, version, stat, errmsg)
    type(gpud_client), intent(in) :: client
    character(*), intent(in) :: name, original
    integer(c_int64_t), intent(in), optional :: version
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    integer(c_int64_t) :: number
    type(c_error) :: err
    number = 0
    if (present(version)) number = version
    err%status = c_snapshot(client%handle, to_c(name), to_c(original), number, c_null_ptr, &
                            c_null_ptr, err)
    call report(err, stat, errmsg)
  end subroutine

  subroutine gpud_model_open(client, name, model, version, stat, errmsg)
    type(gpud_client), intent(in) :: client
    character(*), intent(in) :: name
    type(gpud_model), intent(out) :: model
    integer(c_int64_t), intent(in), optional :: version
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(c_model_options) :: options
    type(c_error) :: err
    options%size = int(c_sizeof(options))
    if (present(version)) options%version = version
    err%status = c_model_open(client%handle, to_c(name), options, model%handle, err)
    call report(err, stat, errmsg)
  end subroutine

  subroutine gpud_model_close(model)
    type(gpud_model), intent(inout) :: model
    call c_model_close(model%handle)
    model%handle = c_null_ptr
  end subroutine

  ! Zeroed memory that calls use without a copy. c_f_pointer() makes an array of it.
  subroutine gpud_buffer_alloc(client, bytes, buffer, stat, errmsg)
    type(gpud_client), intent(in) :: client
    integer(c_size_t), intent(in) :: bytes
    type(c_ptr), intent(out) :: buffer
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(c_error) :: err
    err%status = c_buffer_alloc(client%handle, bytes, buffer, err)
    call report(err, stat, errmsg)
  end subroutine

  subroutine gpud_buffer_free(client, buffer, stat, errmsg)
    type(gpud_client), intent(in) :: client
    type(c_ptr), intent(inout) :: buffer
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(c_error) :: err
    err%status = c_buffer_free(client%handle, buffer, err)
    buffer = c_null_ptr
    call report(err, stat, errmsg)
  end subroutine

  ! ---- States ----

  ! Output `outputs(i)` of each call with the state becomes input `inputs(i)` of the next.
  subroutine gpud_state_open(model, outputs, inputs, state, rows, stat, errmsg)
    type(gpud_model), intent(in) :: model
    character(*), intent(in) :: outputs(:), inputs(size(outputs))
    type(gpud_state), intent(out) :: state
    integer, intent(in), optional :: rows
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    character(max_text, c_char), target :: names(size(outputs), 2)
    type(c_ptr) :: addresses(size(outputs), 2)
    integer(c_size_t) :: row_count
    type(c_error) :: err
    integer :: i
    do i = 1, size(outputs)
      names(i, 1) = to_c(outputs(i))
      names(i, 2) = to_c(inputs(i))
      addresses(i, :) = [c_loc(names(i, 1)), c_loc(names(i, 2))]
    end do
    row_count = 1
    if (present(rows)) row_count = rows
    state%model = model
    err%status = c_state_open(model%handle, addresses(:, 1), addresses(:, 2), &
                              size(outputs, kind=c_size_t), row_count, c_null_ptr, state%handle, err)
    call report(err, stat, errmsg)
  end subroutine

  subroutine gpud_state_close(state)
    type(gpud_state), intent(inout) :: state
    call c_state_close(state%handle)
    state%handle = c_null_ptr
  end subroutine

  subroutine gpud_state_reset(state, stat, errmsg)
    type(gpud_state), intent(in) :: state
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(c_error) :: err
    err%status = c_state_reset(state%handle, err)
    call report(err, stat, errmsg)
  end subroutine

  ! `value` has the name of a carried input. The state's model must still be open.
  subroutine gpud_state_read(state, value, stat, errmsg)
    type(gpud_state), intent(in) :: state
    type(gpud_tensor), intent(in) :: value
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    character(len(value%name) + 1, c_char), target :: name
    type(narrowed), target :: copy
    type(c_tensor) :: received
    type(c_error) :: err
    call prepare(state%model, value, 1, .true., name, copy, received, err, is_written=.true.)
    if (err%status == gpud_ok) err%status = c_state_read(state%handle, received, err)
    if (err%status == gpud_ok) call deliver(value, 1, received, copy, err)
    call report(err, stat, errmsg)
  end subroutine

  subroutine gpud_state_copy(to, from, stat, errmsg)
    type(gpud_state), intent(in) :: to, from
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(c_error) :: err
    err%status = c_state_copy(to%handle, from%handle, err)
    call report(err, stat, errmsg)
  end subroutine

  ! ---- Tensors ----

  type(gpud_tensor) function tensor_of_real32(array, name) result(tensor)
    real(c_float), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, float32, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_real64(array, name) result(tensor)
    real(c_double), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, float64, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_int8(array, name) result(tensor)
    integer(c_int8_t), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, int8, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_int16(array, name) result(tensor)
    integer(c_int16_t), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, int16, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_int32(array, name) result(tensor)
    integer(c_int32_t), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, int32, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_int64(array, name) result(tensor)
    integer(c_int64_t), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, int64, storage_size(array), array, name)
  end function

  type(gpud_tensor) function tensor_of_bool(array, name) result(tensor)
    logical(c_bool), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    call describe(tensor, bool, storage_size(array), array, name)
  end function

  subroutine describe(tensor, dtype, element_bits, array, name)
    type(gpud_tensor), intent(out) :: tensor
    integer(c_int), intent(in) :: dtype
    integer, intent(in) :: element_bits
    type(*), intent(in), target :: array(..)
    character(*), intent(in), optional :: name
    integer :: axis
    tensor%c%dtype = dtype
    tensor%c%rank = rank(array)
    do axis = 1, min(rank(array), max_rank)
      tensor%c%shape(axis) = size(array, rank(array) + 1 - axis, c_int64_t)
    end do
    tensor%c%bytes = size(array, kind=c_size_t)*(element_bits/8)
    tensor%is_contiguous = is_contiguous(array) .or. tensor%c%bytes == 0
    if (tensor%is_contiguous .and. tensor%c%bytes > 0) tensor%c%data = c_loc(array)
    if (present(name)) tensor%name = name
  end subroutine

  ! ---- Calls ----

  subroutine infer_real32(model, x, y, timeout, priority, version, stat, errmsg)
    type(gpud_model), intent(in) :: model
    real(c_float), intent(in), contiguous, target :: x(..)
    real(c_float), intent(inout), contiguous, target :: y(..)
    real, intent(in), optional :: timeout
    integer, intent(in), optional :: priority
    integer(c_int64_t), intent(out), optional :: version
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call infer_tensors(model, [gpud_tensor(x)], [gpud_tensor(y)], timeout, priority, version, &
                       stat, errmsg)
  end subroutine

  subroutine infer_real64(model, x, y, timeout, priority, version, stat, errmsg)
    type(gpud_model), intent(in) :: model
    real(c_double), intent(in), contiguous, target :: x(..)
    real(c_double), intent(inout), contiguous, target :: y(..)
    real, intent(in), optional :: timeout
    integer, intent(in), optional :: priority
    integer(c_int64_t), intent(out), optional :: version
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    call infer_tensors(model, [gpud_tensor(x)], [gpud_tensor(y)], timeout, priority, version, &
                       stat, errmsg)
  end subroutine

  ! Give every input, and the outputs that you want. With a state, name them, and leave out those
  ! that it carries.
  subroutine infer_tensors(model, inputs, outputs, timeout, priority, version, stat, errmsg, &
                           state, seed)
    type(gpud_model), intent(in) :: model
    type(gpud_tensor), intent(in) :: inputs(:), outputs(:)
    real, intent(in), optional :: timeout
    integer, intent(in), optional :: priority
    integer(c_int64_t), intent(out), optional :: version
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    type(gpud_state), intent(in), optional :: state
    integer(c_int64_t), intent(in), optional, target :: seed
    type(c_tensor) :: sent(size(inputs)), received(size(outputs))
    type(narrowed), target :: sent_copies(size(inputs)), received_copies(size(outputs))
    character(len(inputs%name) + 1, c_char), target :: names(size(inputs) + size(outputs))
    integer(c_int64_t), target :: answered
    type(c_call_options) :: options
    type(c_error) :: err
    integer :: i

    answered = 0
    options = c_call_options(int(c_sizeof(options)), 0, microseconds(timeout), c_loc(answered))
    if (present(priority)) options%priority = priority
    if (present(seed)) options%seed = c_loc(seed)
    if (present(state)) then
      options%state = state%handle
      if (.not. c_associated(state%handle)) call refuse(err, .true., 1, "the state is not open")
      if (any(inputs%name == "") .or. any(outputs%name == "")) &
        call refuse(err, .true., 1, "with a state, every tensor needs its name")
    end if
    do i = 1, size(inputs)
      call prepare(model, inputs(i), i, .true., names(i), sent_copies(i), sent(i), err)
    end do
    do i = 1, size(outputs)
      call prepare(model, outputs(i), i, .false., names(size(inputs) + i), received_copies(i), &
                   received(i), err)
    end do
    if (err%status == gpud_ok) err%status = c_infer(model%handle, sent, size(sent, kind=c_size_t), &
      received, size(received, kind=c_size_t), options, err)
    do i = 1, size(outputs)
      if (err%status == gpud_ok) call deliver(outputs(i), i, received(i), received_copies(i), err)
    end do
    if (present(version)) version = answered
    call report(err, stat, errmsg)
  end subroutine

  ! Null if the model has no such port, which the library then reports.
  function find_port(model, name, position, is_input) result(port)
    type(gpud_model), intent(in) :: model
    character(*), intent(in) :: name
    integer, intent(in) :: position
    logical, intent(in) :: is_input
    type(c_port), pointer :: port
    type(c_ptr) :: found
    integer(c_size_t) :: index
    index = merge(position - 1, 0, name == "")
    do
      if (is_input) found = c_model_input(model%handle, index)
      if (.not. is_input) found = c_model_output(model%handle, index)
      port => null()
      if (.not. c_associated(found)) return
      call c_f_pointer(found, port)
      if (name == "") return
      if (from_c(port%name) == name) return
      index = index + 1
    end do
  end function

  ! `c` points into `name` and `copy`.
  subroutine prepare(model, tensor, position, is_input, name, copy, c, err, is_written)
    type(gpud_model), intent(in) :: model
    type(gpud_tensor), intent(in) :: tensor
    integer, intent(in) :: position
    logical, intent(in) :: is_input
    character(*, c_char), intent(out), target :: name
    type(narrowed), intent(inout), target :: copy
    type(c_tensor), intent(out) :: c
    type(c_error), intent(inout) :: err
    logical, intent(in), optional :: is_written ! Present for an input that a state fills.
    type(c_port), pointer :: port
    real(c_double), pointer :: wide(:)
    real(c_float), target, save :: nowhere

    c = tensor%c
    name = to_c(tensor%name)
    if (tensor%name /= "") c%name = c_loc(name)
    if (c%bytes == 0) c%data = c_loc(nowhere) ! Otherwise the library would allocate the output.
    if (.not. tensor%is_contiguous) call refuse(err, is_input, position, "it is not contiguous")
    port => find_port(model, tensor%name, position, is_input)
    if (.not. associated(port) .or. err%status /= gpud_ok) return

    if (c%dtype == int8 .and. port%dtype == uint8) c%dtype = uint8
    if (c%dtype == float64 .and. port%dtype == float32) then
      c%dtype = float32
      if (c%bytes > 0) then
        call c_f_pointer(c%data, wide, [c%bytes/8])
        allocate (copy%values(size(wide, kind=c_size_t)))
        if (is_input .and. .not. present(is_written)) then
          if (any(abs(wide) > huge(nowhere) .and. abs(wide) <= huge(wide))) then
            call refuse(err, is_input, position, "it has a value that is too large for float32")
            return
          end if
          copy%values(:) = real(wide, c_float)
        end if
        c%data = c_loc(copy%values)
        c%bytes = c%bytes/2
      end if
    end if
    if (c%dtype /= port%dtype) call refuse(err, is_input, position, "expected "// &
      trim(from_c(c_dtype_name(port%dtype)))//", got "//trim(from_c(c_dtype_name(c%dtype))))
    ! One example may come without the batch axis.
    if (c%rank + 1 == port%rank .and. port%shape(1) <= 1) then
      c%shape = [1_c_int64_t, c%shape(:max_rank - 1)]
      c%rank = c%rank + 1
    end if
  end subroutine

  subroutine deliver(tensor, position, result, copy, err)
    type(gpud_tensor), intent(in) :: tensor
    integer, intent(in) :: position
    type(c_tensor), intent(in) :: result
    type(narrowed), intent(in) :: copy
    type(c_error), intent(inout) :: err
    real(c_double), pointer :: wide(:)
    integer(c_size_t) :: count
    character(200) :: shape_text
    if (.not. holds(tensor%c%shape(:min(tensor%c%rank, max_rank)), result%shape(:result%rank))) then
      write (shape_text, "(*(i0, :, ', '))") result%shape(result%rank:1:-1)
      call refuse(err, .false., position, "expected an array of shape ("//trim(shape_text)//")")
    else if (allocated(copy%values)) then
      count = product(result%shape(:result%rank))
      call c_f_pointer(tensor%c%data, wide, [count])
      wide = copy%values(:count)
    end if
  end subroutine

  ! Does each element land at its own index? Axes of size 1 do not matter, and the array may have
  ! room for a longer batch. Both shapes are in C's order.
  pure logical function holds(array, result)
    integer(c_int64_t), intent(in) :: array(:), result(:)
    holds = count(array /= 1) == count(result /= 1)
    if (holds) holds = all(pack(array, array /= 1) == pack(result, result /= 1))
    if (.not. holds .and. size(array) == size(result)) holds = all(array(2:) == result(2:))
  end function

  ! ---- Arguments and errors ----

  ! 0, which is the library's default, if there is none.
  pure integer(c_int64_t) function microseconds(seconds)
    real, intent(in), optional :: seconds
    microseconds = 0
    if (present(seconds)) microseconds = ceiling(min(max(seconds*1d6, 1d0), 1d18), c_int64_t)
  end function

  subroutine optional_text(string, text, address)
    character(*), intent(in), optional :: string
    character(:, c_char), allocatable, target, intent(out) :: text
    type(c_ptr), intent(out) :: address
    address = c_null_ptr
    if (.not. present(string)) return
    text = to_c(string)
    address = c_loc(text)
  end subroutine

  ! The first failure stands.
  subroutine refuse(err, is_input, position, reason)
    type(c_error), intent(inout) :: err
    logical, intent(in) :: is_input
    integer, intent(in) :: position
    character(*), intent(in) :: reason
    character(max_text) :: message
    if (err%status /= gpud_ok) return
    write (message, "(a, 1x, i0, ': ', 2a)") trim(merge("input ", "output", is_input)), position, &
      reason, c_null_char
    err = c_error(gpud_invalid, transfer(message, err%message))
  end subroutine

  subroutine report(err, stat, errmsg)
    type(c_error), intent(in), target :: err
    integer, intent(out), optional :: stat
    character(*), intent(inout), optional :: errmsg
    if (present(stat)) stat = err%status
    if (err%status == gpud_ok) return
    if (present(errmsg)) errmsg = from_c(c_loc(err%message))
    if (.not. present(stat)) error stop "gpud: "//trim(from_c(c_loc(err%message)))
  end subroutine
end module
