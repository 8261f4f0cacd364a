! The part of gpud.h that the module gpud uses, as it is in C.
module gpud_c
  use, intrinsic :: iso_c_binding
  implicit none

  integer, parameter :: max_rank = 8, max_text = 1020

  type, bind(c) :: c_error
    integer(c_int) :: status = 0
    character(kind=c_char) :: message(max_text)
  end type

  type, bind(c) :: c_tensor
    type(c_ptr) :: name = c_null_ptr
    integer(c_int) :: dtype = 0
    integer(c_int32_t) :: rank = 0
    integer(c_int64_t) :: shape(max_rank) = 0
    type(c_ptr) :: data = c_null_ptr
    integer(c_size_t) :: bytes = 0
    integer(c_int64_t) :: device = 0, device_offset = 0
  end type

  type, bind(c) :: c_port
    type(c_ptr) :: name
    integer(c_int) :: dtype
    integer(c_int32_t) :: rank
    integer(c_int64_t) :: shape(max_rank)
  end type

  type, bind(c) :: c_connect_options
    integer(c_int32_t) :: size = 0, flags = 0
    integer(c_int64_t) :: timeout_us = 0
    type(c_ptr) :: token = c_null_ptr
  end type

  type, bind(c) :: c_model_options
    integer(c_int32_t) :: size = 0, flags = 0
    integer(c_int64_t) :: version = 0
  end type

  type, bind(c) :: c_load_options
    integer(c_int32_t) :: size = 0, flags = 0
    integer(c_int64_t) :: timeout_us = 0
    type(c_ptr) :: precision = c_null_ptr
    integer(c_int64_t) :: max_batch = 0, batch_delay_us = 0
    integer(c_int32_t) :: priority = 0, keep_versions = 0
    type(c_ptr) :: warm_up = c_null_ptr
    integer(c_int64_t) :: result_cache = 0
  end type

  type, bind(c) :: c_call_options
    integer(c_int32_t) :: size = 0, flags = 0
    integer(c_int64_t) :: timeout_us = 0
    type(c_ptr) :: version = c_null_ptr
    integer(c_int32_t) :: priority = 0, reserved = 0
    type(c_ptr) :: state = c_null_ptr, seed = c_null_ptr
  end type

  interface
    integer(c_int) function c_connect(server, options, client, err) bind(c, name="gpud_connect")
      import
      type(c_ptr), value :: server
      type(c_connect_options), intent(in) :: options
      type(c_ptr), intent(out) :: client
      type(c_error), intent(inout) :: err
    end function

    subroutine c_close(client) bind(c, name="gpud_close")
      import
      type(c_ptr), value :: client
    end subroutine

    integer(c_int) function c_model_open(client, name, options, model, err) &
        bind(c, name="gpud_model_open")
      import
      type(c_ptr), value :: client
      character(kind=c_char), intent(in) :: name(*)
      type(c_model_options), intent(in) :: options
      type(c_ptr), intent(out) :: model
      type(c_error), intent(inout) :: err
    end function

    subroutine c_model_close(model) bind(c, name="gpud_model_close")
      import
      type(c_ptr), value :: model
    end subroutine

    type(c_ptr) function c_model_input(model, index) bind(c, name="gpud_model_input")
      import
      type(c_ptr), value :: model
      integer(c_size_t), value :: index
    end function

    type(c_ptr) function c_model_output(model, index) bind(c, name="gpud_model_output")
      import
      type(c_ptr), value :: model
      integer(c_size_t), value :: index
    end function

    integer(c_int) function c_infer(model, inputs, input_count, outputs, output_count, options, &
                                    err) bind(c, name="gpud_infer")
      import
      type(c_ptr), value :: model
      type(c_tensor), intent(in) :: inputs(*)
      type(c_tensor), intent(inout) :: outputs(*)
      integer(c_size_t), value :: input_count, output_count
      type(c_call_options), intent(in) :: options
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_load_file(client, name, path, options, version, err) &
        bind(c, name="gpud_load_file")
      import
      type(c_ptr), value :: client, version
      character(kind=c_char), intent(in) :: name(*), path(*)
      type(c_load_options), intent(in) :: options
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_snapshot(client, name, original, number, options, version, err) &
        bind(c, name="gpud_snapshot")
      import
      type(c_ptr), value :: client, options, version
      character(kind=c_char), intent(in) :: name(*), original(*)
      integer(c_int64_t), value :: number
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_state_open(model, outputs, inputs, count, rows, options, state, err) &
        bind(c, name="gpud_state_open")
      import
      type(c_ptr), value :: model, options
      type(c_ptr), intent(in) :: outputs(*), inputs(*)
      integer(c_size_t), value :: count, rows
      type(c_ptr), intent(out) :: state
      type(c_error), intent(inout) :: err
    end function

    subroutine c_state_close(state) bind(c, name="gpud_state_close")
      import
      type(c_ptr), value :: state
    end subroutine

    integer(c_int) function c_state_reset(state, err) bind(c, name="gpud_state_reset")
      import
      type(c_ptr), value :: state
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_state_read(state, tensor, err) bind(c, name="gpud_state_read")
      import
      type(c_ptr), value :: state
      type(c_tensor), intent(inout) :: tensor
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_state_copy(to, from, err) bind(c, name="gpud_state_copy")
      import
      type(c_ptr), value :: to, from
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_buffer_alloc(client, bytes, buffer, err) &
        bind(c, name="gpud_buffer_alloc")
      import
      type(c_ptr), value :: client
      integer(c_size_t), value :: bytes
      type(c_ptr), intent(out) :: buffer
      type(c_error), intent(inout) :: err
    end function

    integer(c_int) function c_buffer_free(client, buffer, err) bind(c, name="gpud_buffer_free")
      import
      type(c_ptr), value :: client, buffer
      type(c_error), intent(inout) :: err
    end function

    type(c_ptr) function c_dtype_name(dtype) bind(c, name="gpud_dtype_name")
      import
      integer(c_int), value :: dtype
    end function

    integer(c_int) function c_usleep(microseconds) bind(c, name="usleep")
      import
      integer(c_int), value :: microseconds
    end function

    integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  ! Padded with blanks. A result of deferred length would not be safe for threads in gfortran.
  function from_c(text) result(string)
    type(c_ptr), intent(in) :: text
    character(max_text) :: string
    character(kind=c_char), pointer :: chars(:)
    integer :: i
    call c_f_pointer(text, chars, [c_strlen(text)])
    string = ""
    do i = 1, min(size(chars), max_text)
      string(i:i) = chars(i)
    end do
  end function

  ! Fortran pads a string with blanks, and C ends one with a zero.
  pure function to_c(string) result(text)
    character(*), intent(in) :: string
    character(len_trim(string) + 1, c_char) :: text
    text = trim(string)//c_null_char
  end function
end module
