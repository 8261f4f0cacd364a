# Needs gpud on PATH. `./run test julia` runs this with one thread, and with thirty.
using Gpud, Test
using Base.Threads: @spawn, @threads

include("fixtures.jl")

const W = Float32[1 2 3; 4 5 6]
const X = Float32[1 2 3 4; 5 6 7 8; 9 10 11 12]

function test_calls(client, net)
    @test (net.inputs[1].size, net.outputs[1].size) == ((3, nothing), (2, nothing))
    @test net(X) == net((x=X,)) == net(Dict("x" => X)) == (W * X, -W * X)
    for x in (Float64.(X), Int.(X), view(X, :, 2:3), view(X, :, 1:2:4), Matrix(X')', X[:, 1:0])
        @test net(x)[1] == W * x
    end
    y = zeros(Float32, 2, 4)
    @test Gpud.infer(net, X; into=(; y), priority=:high) == (outputs=(W * X, -W * X), version=1)
    @test y == W * X

    @test_throws "did you mean 'net'" Gpud.model(client, "nett")
    @test_throws InexactError net(fill(1e39, 3, 1))
    @test_throws DimensionMismatch net(X; into=zeros(Float32, 4, 2))
    for mistake in (() -> net(X'), net, () -> net(X, X), () -> net((w=X,)),
        () -> net(X; into=zeros(2, 4)), () -> net(X; into=zeros(Float32, 2)))
        @test status_of(mistake) == :invalid
    end
end

function test_tasks(net)
    right = zeros(Bool, 300)
    @threads for i in eachindex(right)
        right[i] = net(X .+ i)[1] == W * (X .+ i)
    end
    @test all(right)
    tasks = map(1:300) do i
        @spawn all(1:5) do round
            yield()
            i == round && GC.gc(false)
            net(X .* i .+ round)[1] == W * (X .* i .+ round)
        end
    end
    @test all(fetch, tasks)
end

function test_waiting(daemon, client, net)
    tasks = paused(daemon) do
        tasks = [[@async(net(X)[1]) for _ in 1:8]; [@async(Gpud.report(client, :status)) for _ in 1:8]]
        @test status_of(() -> net(X; timeout=0.2)) == :timeout
        GC.gc()
        @test !any(istaskdone, tasks)
        schedule(tasks[1], InterruptException(); error=true)
        tasks
    end
    @test_throws TaskFailedException fetch(tasks[1])
    @test all(task -> fetch(task) == W * X, tasks[2:8])
    @test all(task -> occursin("release", fetch(task)), tasks[9:end])
end

function test_memory(client, net)
    kept = Gpud.buffer(client, Float32, 3, 4) do x
        x .= X
        Gpud.buffer(y -> @test(net(x; into=y)[1] == W * X), client, Float32, 2, 4)
        @test net(view(x, :, 2:3))[1] == W * X[:, 2:3]
        x
    end
    @test status_of(() -> kept[1]) == :invalid
    @test_throws "on purpose" Gpud.to_device(client, X) do x
        Gpud.device_array(client, Float32, 2, 4) do y
            @test Array(net(x; into=y)[1]) == W * X
            @test status_number(client, "tensor_bytes") > 0
            error("on purpose")
        end
    end
    @test status_number(client, "tensor_bytes") == 0
    @test status_of(() -> Gpud.device_array(client, UInt8, 2^40)) == :no_memory
end

# Together they want six times the limit, and no finalizer runs to make room.
function test_thirty_allocators(client, net)
    columns = status_number(client, "tensor_limit_bytes") ÷ 5 ÷ 12
    go = Base.Event()
    tasks = map(1:30) do i
        @spawn all(1:3) do _
            Gpud.device_array(client, Float32, 3, columns) do x
                wait(go)
                copyto!(x, fill(Float32(i), 3, columns))
                Array(x)[:, end] == fill(i, 3) && net(X .+ i)[1] == W * (X .+ i)
            end
        end
    end
    @test timedwait(() -> status_number(client, "waiting_allocations") >= 25, 300) == :ok
    GC.gc()
    GC.enable(false)
    notify(go)
    @test all(fetch, tasks)
    GC.enable(true)
    @test status_number(client, "tensor_bytes") == 0
end

function test_versions(client, net)
    version = Gpud.push_weights(client, "net", (W=2W,); persist=false)
    @test Gpud.infer(net, X) == (outputs=(2W * X, -2W * X), version=version)
    @test Gpud.model(client, "net"; version=version - 1)(X)[1] == W * X
    mktemp() do path, _
        write(path, dense_onnx(3W))
        Gpud.load(client, "net", path; precision=:fp16, max_batch=7)
    end
    @test net(X)[1] == 3W * X
    @test occursin("\"max_batch\":7", Gpud.report(client, :models))
    @test Gpud.model(client, "net") === net
    Gpud.load(client, "net", dense_onnx(W; input="renamed"))
    @test status_of(() -> net(X)) == :invalid
    net = Gpud.model(client, "net")
    @test net((renamed=X,))[1] == W * X
    Gpud.unload(client, "net")
    @test status_of(() -> net(X)) == status_of(() -> Gpud.model(client, "net")) == :not_found
end

@testset "Gpud, shared_memory=$shared_memory" for shared_memory in (true, false)
    with_daemon() do daemon, socket
        @test status_of(() -> Gpud.connect("$socket.absent")) == :unavailable
        net, left = Gpud.connect(socket; shared_memory) do client
            Gpud.load(client, "net", dense_onnx(W))
            net = Gpud.model(client, "net")
            @testset "calls have Flux's layout" test_calls(client, net)
            @testset "tasks share a model" test_tasks(net)
            @testset "a wait blocks no task and no collection" test_waiting(daemon, client, net)
            @testset "do blocks free memory" test_memory(client, net)
            @testset "thirty allocators take turns" test_thirty_allocators(client, net)
            @testset "versions" test_versions(client, net)
            net, Gpud.to_device(client, X)
        end
        @test status_of(() -> net(X)) == status_of(() -> Array(left)) == :invalid
        close(left)
    end
end

@testset "a load reaches every daemon of a list" begin
    with_daemon() do _, first
        with_daemon() do _, second
            Gpud.connect(client -> Gpud.load(client, "net", dense_onnx(W)), "$first,$second")
            for socket in (first, second)
                @test Gpud.connect(client -> Gpud.model(client, "net")(X)[1], socket) == W * X
            end
        end
    end
end

@testset "opening a model again gets past a lost version" begin
    with_daemon(; net=dense_onnx(W)) do daemon, socket
        Gpud.connect(socket) do client
            Gpud.load(client, "net", dense_onnx(2W))
            net = Gpud.model(client, "net")
            @test net(X)[1] == 2W * X
            kill(daemon)
            wait(daemon)
            next = run(daemon.cmd; wait=false)
            try
                @test status_of(() -> net(X)) == :lost
                @test Gpud.model(client, "net")(X)[1] == W * X
            finally
                kill(next)
                wait(next)
            end
        end
    end
end

@testset "states and snapshots" begin
    square = Float32[1 2; 3 4]
    with_daemon(net=dense_onnx(square)) do _, socket
        Gpud.connect(socket) do client
            @test Gpud.snapshot(client, "past", "net"; result_cache=2^20, reproducible=true) == 1
            past = Gpud.model(client, "past")
            @test past(square)[1] == past(square)[1] == past(square; seed=0)[1] == square * square
            @test status_number(client, "cache_hits") == 4
            Gpud.load(client, "counter", counter_onnx())
            Gpud.state(Gpud.model(client, "counter"), :y => :total; rows=2) do actor
                @test [actor(square) for _ in 1:2] == [-square, -2square]
                branch = copy(actor)
                @test Gpud.reset!(actor)[:total] == zero(square)
                @test Gpud.infer(branch, square).outputs == (-3square,)
                close(branch)
                @test status_of(() -> branch(square)) == :invalid
            end
            @test status_number(client, "tensor_bytes") == 0
        end
    end
end
