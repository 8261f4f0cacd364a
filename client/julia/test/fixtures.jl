# A daemon of one's own, and a small ONNX file written field by field.

varint(n) = n < 0x80 ? UInt8[n] : UInt8[n&0x7f|0x80; varint(n >> 7)]
field(number, value::Integer) = [varint(number << 3); varint(value)]
field(number, text::String) = field(number, Vector{UInt8}(text))
function field(number, parts::Vector{UInt8}...)
    bytes = vcat(parts...)
    [varint(number << 3 | 2); varint(length(bytes)); bytes]
end

function port(number, name, width)
    shape = field(2, field(1, field(2, "batch")), field(1, field(1, width)))
    field(number, field(1, name), field(2, field(1, field(1, 1), shape)))
end

node(operator, inputs, output) =
    field(1, (field(1, name) for name in inputs)..., field(2, output), field(4, operator))

"Gives `y = W * x`, as Flux's `Dense` does, and `z = -y`."
function dense_onnx(W::Matrix{Float32}; input="x")
    outputs, inputs = size(W)
    weights = field(5, field(1, inputs), field(1, outputs), field(2, 1), field(8, "W"),
        field(9, collect(reinterpret(UInt8, vec(W)))))
    graph = field(7, node("MatMul", [input, "W"], "y"), node("Neg", ["y"], "z"), weights,
        port(11, input, inputs), port(12, "y", outputs), port(12, "z", outputs))
    [field(1, 8); field(8, field(2, 17)); graph]
end

"Gives `y = total + x` and `z = -y`."
function counter_onnx()
    graph = field(7, node("Add", ["total", "x"], "y"), node("Neg", ["y"], "z"),
        port(11, "total", 2), port(11, "x", 2), port(12, "y", 2), port(12, "z", 2))
    [field(1, 8); field(8, field(2, 17)); graph]
end

function with_daemon(block; net=nothing)
    mktempdir() do folder
        socket, models = joinpath(folder, "gpud.sock"), mkdir(joinpath(folder, "models"))
        net === nothing || write(joinpath(models, "net.onnx"), net)
        flags = `--socket $socket --models $models --device cpu --memory-limit 64M --log-level error`
        daemon = run(pipeline(`gpud $flags`; stderr); wait=false)
        try
            timedwait(() -> issocket(socket) || process_exited(daemon), 300)
            block(daemon, socket)
        finally
            kill(daemon, SIGCONT)
            kill(daemon)
            @test success(daemon)
        end
    end
end

const SIGCONT, SIGSTOP = 18, 19

function paused(block, daemon)
    kill(daemon, SIGSTOP)
    try
        timedwait(() -> occursin("stopped", read("/proc/$(getpid(daemon))/status", String)), 300)
        block()
    finally
        kill(daemon, SIGCONT)
    end
end

status_number(client, key) = parse(Int, match(Regex("\"$key\":(\\d+)"), Gpud.report(client, :status))[1])

function status_of(block)
    try
        block()
        :ok
    catch problem
        problem isa GpudError ? problem.status : rethrow()
    end
end
