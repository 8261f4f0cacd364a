# shellcheck shell=bash
# Completion for gpud and gpud-cli. Commands and options come from their help, and models from the
# daemon. Whatever is not matched here is completed as a file.

_gpud_offer() {
    local word
    while read -r word; do
        [[ $word != "${COMP_WORDS[COMP_CWORD]}"* ]] || COMPREPLY+=("$word")
    done
}

# The lines of a program's help that describe options.
_gpud_options() {
    "$@" --help 2>/dev/null | grep '^  -'
}

# Returns false unless the word is an option, or an option's value.
_gpud_complete_option() {
    local previous=${COMP_WORDS[COMP_CWORD - 1]}
    case $previous in
    --precision) _gpud_offer < <(printf '%s\n' fp32 tf32 fp16 bf16) ;;
    --priority) _gpud_offer < <(printf '%s\n' low normal high) ;;
    --device) _gpud_offer < <([[ ${2:-} == inspect ]] || echo auto; printf '%s\n' cpu cuda) ;;
    --log-level) _gpud_offer < <(printf '%s\n' error warning info debug) ;;
    --server | --output | -o) ;;
    *)
        [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] || return 1
        _gpud_offer < <(_gpud_options "$@" | grep -oE -- '--[a-z-]+' | sort -u)
        ;;
    esac
}

_gpud() {
    COMPREPLY=()
    _gpud_complete_option "$1"
}

_gpud_cli() {
    local i operands=() server=()
    COMPREPLY=()
    for ((i = 1; i < COMP_CWORD; i++)); do
        case ${COMP_WORDS[i]} in
        --json | --csv | --empty-as-nan | --plan | --reproducible | --no-persist | --help | -h) ;;
        -?*)
            local option=${COMP_WORDS[i]} value=${COMP_WORDS[++i]}
            # Bash splits words at = and :.
            while [[ ${COMP_WORDS[i]} == [=:] || ${COMP_WORDS[i + 1]} == [=:] ]]; do
                value+=${COMP_WORDS[++i]}
            done
            [[ $option != --server ]] || server=(--server "${value#=}")
            ;;
        *) operands+=("${COMP_WORDS[i]}") ;;
        esac
    done
    _gpud_complete_option "$1" "${operands[@]:0:1}" && return
    case ${#operands[@]}:${operands[0]:-} in
    0: | 1:help) _gpud_offer < <("$1" help | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p') ;;
    1:infer | 1:bench | 1:profile | 1:load | 1:unload)
        _gpud_offer < <(timeout 2 "$1" "${server[@]}" models 2>/dev/null |
            sed -n 's/^\([^ ].*\), version [0-9]*: .*/\1/p')
        ;;
    esac
}

complete -o default -F _gpud gpud
complete -o default -F _gpud_cli gpud-cli
