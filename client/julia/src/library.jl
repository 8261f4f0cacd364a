# gpud.h in Julia's terms.

const Handle = Ptr{Cvoid}
const MAX_RANK = 8
const Shape = NTuple{MAX_RANK,Int64}

# By ONNX's numbers.
const TYPES = Dict{Cint,DataType}(
    1 => Float32, 2 => UInt8, 3 => Int8, 4 => UInt16, 5 => Int16, 6 => Int32, 7 => Int64,
    9 => Bool, 10 => Float16, 11 => Float64, 12 => UInt32, 13 => UInt64)
const CODES = Dict(T => code for (code, T) in TYPES)
const PRIORITIES = Dict(:low => -1, :normal => 0, :high => 1)

struct CError
    status::Cint
    message::NTuple{1020,UInt8}
end

struct CPort
    name::Cstring
    dtype::Cint
    rank::Int32
    shape::Shape
    is_string::UInt64
end

Base.@kwdef struct CTensor
    name::Ptr{UInt8} = C_NULL
    dtype::Cint = 0
    rank::Int32 = 0
    shape::Shape = ntuple(_ -> 0, MAX_RANK)
    data::Ptr{Cvoid} = C_NULL
    bytes::Csize_t = 0
    device::UInt64 = 0
    device_offset::UInt64 = 0
end

struct CConnectOptions
    size::UInt32
    flags::UInt32
    timeout_us::UInt64
    token::Ptr{UInt8}
end

# Both gpud_model_options and gpud_device_options.
struct CNumberOptions
    size::UInt32
    flags::UInt32
    number::UInt64
end

struct CCallOptions
    size::UInt32
    flags::UInt32
    timeout_us::UInt64
    version::Ptr{UInt64}
    priority::Int32
    reserved::UInt32
    state::Ptr{Cvoid}
    seed::Ptr{UInt64}
end

struct CLoadOptions
    size::UInt32
    flags::UInt32
    timeout_us::UInt64
    precision::Ptr{UInt8}
    max_batch::UInt64
    batch_delay_us::UInt64
    priority::Int32
    keep_versions::UInt32
    warm_up::Ptr{UInt8}
    result_cache::UInt64
end

options(T, fields...) = Ref(T(sizeof(T), fields...))

"A failure. `status` is the C library's name for it, such as `:not_found`, `:busy` or `:timeout`."
struct GpudError <: Exception
    status::Symbol
    message::String
end

Base.showerror(io::IO, e::GpudError) = print(io, "GpudError (", e.status, "): ", e.message)

invalid(message) = throw(GpudError(:invalid, message))

function load_library()
    program = Sys.which("gpud")
    beside = program === nothing ? [] : [joinpath(dirname(realpath(program)), "../lib/libgpud.so.0")]
    places = haskey(ENV, "GPUD_LIBRARY") ? [ENV["GPUD_LIBRARY"]] : ["libgpud.so.0"; beside]
    for place in places
        found = dlopen(place; throw_error=false)
        found === nothing || return found
    end
    error("cannot load $(join(places, " or ")); install gpud, or set GPUD_LIBRARY to libgpud.so")
end

# The address of one of the library's functions, looked up at its first use.
macro symbol(name)
    address = Ref{UInt}(0)
    :(Ptr{Cvoid}($address[] != 0 ? $address[] : $address[] = UInt(dlsym(load_library(), $name))))
end

# Calls `function(arguments..., err)` and gives a GpudError or nothing. The garbage collector may
# run meanwhile, so every argument is made plain first, and kept alive.
macro attempt(call)
    types = [esc(argument.args[2]) for argument in call.args[2:end]]
    values = [esc(argument.args[1]) for argument in call.args[2:end]]
    kept, plain = [gensym() for _ in types], [gensym() for _ in types]
    quote
        address, err = @symbol($(QuoteNode(call.args[1]))), Ref{CError}()
        $((:($k = Base.cconvert($T, $v)) for (k, T, v) in zip(kept, types, values))...)
        GC.@preserve err $(kept...) begin
            $((:($p = Base.unsafe_convert($T, $k)) for (p, T, k) in zip(plain, types, kept))...)
            err_pointer = Base.unsafe_convert(Ptr{CError}, err)
            state = ccall(:jl_gc_safe_enter, Int8, ())
            status = ccall(address, Cint, ($(types...), Ptr{CError}), $(plain...), err_pointer)
            ccall(:jl_gc_safe_leave, Cvoid, (Int8,), state)
            status == 0 ? nothing : failure(status, err_pointer)
        end
    end
end

function failure(status, err::Ptr{CError})
    name = unsafe_string(ccall(@symbol(:gpud_status_name), Cstring, (Cint,), status))
    GpudError(Symbol(name), unsafe_string(Ptr{UInt8}(err) + fieldoffset(CError, 2)))
end

check(outcome) = outcome isa Exception ? throw(outcome) : outcome

free(memory) = ccall(@symbol(:gpud_free), Cvoid, (Ptr{Cvoid},), memory)

text_pointer(text::String) = pointer(text)
text_pointer(::Nothing) = C_NULL

microseconds(::Nothing) = 0
function microseconds(seconds::Real)
    seconds >= 0 || invalid("expected a time in seconds, got $seconds")
    ceil(UInt64, clamp(seconds * 1e6, 1, 2.0^62))
end

priority_number(priority) =
    get(() -> invalid("the priority is :low, :normal or :high, not $priority"), PRIORITIES, priority)

type_code(T) = get(() -> invalid("gpud has no element type $T"), CODES, T)

# A column-major array has the bytes of the row-major one whose axes are in the opposite order.
function row_major(dims::Dims)
    length(dims) <= MAX_RANK || invalid("expected at most $MAX_RANK axes, got $(length(dims))")
    ntuple(i -> i <= length(dims) ? Int64(dims[end+1-i]) : 0, Val(MAX_RANK))
end

column_major(tensor) = ntuple(i -> Int(tensor.shape[tensor.rank+1-i]), tensor.rank)
