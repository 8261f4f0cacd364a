# Checks the includes of the C and CUDA files that it is given: a folder of daemon/ includes only
# itself and those below it, nothing outside daemon/ includes any of them, and only
# daemon/backend/cuda includes NVIDIA's headers.

BEGIN {
    count = split("ir config backend compiler onnx device models server inspect", layers)
    for (i = 1; i <= count; i++)
        height[layers[i]] = i
}

function complain(problem) {
    print FILENAME ":" FNR ": " problem
    failed = 1
}

FNR == 1 {
    layer = split(FILENAME, path, "/") > 2 && path[1] == "daemon" ? path[2] : ""
    if (layer != "" && !(layer in height))
        complain("daemon/" layer " has no place among the layers in .ci/includes.awk")
}

/^[ \t]*#[ \t]*include[ \t]*["<]/ {
    split($0, quoted, /["<>]/)
    header = quoted[2]
    if (header ~ /^(cuda[^\/]*\.h|cublas|cudnn|nvrtc|nvml)/ && FILENAME !~ /^daemon\/backend\/cuda\//)
        complain("only daemon/backend/cuda may include " header)
    split(header, folders, "/")
    if (path[1] != "daemon" && (folders[1] in height || folders[1] == "daemon"))
        complain(path[1] "/ may not include " header ", which is the daemon's")
    if (!(layer in height))
        next
    if (folders[1] == ".." || folders[1] == "daemon")
        complain("name " header " by its path below daemon/")
    else if (folders[1] in height && height[folders[1]] > height[layer])
        complain(layer " is below " folders[1] ", so it may not include " header)
}

END {
    exit failed
}
