"""bash itself is the oracle: it runs each script with a `launch` that prints its arguments."""

import subprocess

import pytest

from mm_rl.errors import InputError
from mm_rl.importers.shell import unknowns
from mm_rl.importers.shell.walk import Walk

ENVIRONMENT = {"HOME": "/home/u", "NNODES": "4", "EMPTY": ""}
ARGUMENTS = ["first", "second one"]

SCRIPTS = {
    "quotes": r"""a='x  y'
        launch $a "$a" '$a' \$a "\$a \n \"q\"" l=['c','w'] l='["c", "w"]' "['$HOME/a']" a#b "" #c""",
    "continuations": 'launch a \\\n  b\\\nc "d\\\ne" 2>&1 >/dev/stdout | cat # f\n',
    "defaults": r"""
        A=${A:-"${HOME}/v"}; : ${B:=b}; export C=${NNODES:-1} D=$C
        launch $A $B $C ${EMPTY:-e} "${EMPTY-e}" ${A:+set} ${Z:+unset} ${1:-vllm} ${3:-third} $# $MISSING "$@" ${#A}
    """,
    "arithmetic": r"""
        p=$((1024 * 2)); r=$((1024*20))
        launch $(((p + r) * 3)) $(( $p / 3 )) $((-7 / 2)) $((-7 % 2)) $((2 ** 4 + (1 << 3))) $((p > r)) $((NNODES * 8))
    """,
    "arrays": r"""
        DATA=(
            a=1  # it's a comment (with a bracket
            "b=x y"
            c="['$HOME/a', 'b']"
        )
        NONE=(); DATA+=(d=$((2 * 2))); word=a; word+=b
        launch "${DATA[@]}" "${NONE[@]}" ${DATA[0]} "${DATA[*]}" ${#DATA[@]} $word ${NONE[@]+"${NONE[@]}"}
        launch ${DATA[@]+"${DATA[@]}"}
    """,
    "edits": r"""m=org/Qwen-3.5-B
        launch ${m##*/} ${m#*/Q} ${m%.*} ${m%%-*} ${m//-/_} ${m/-/} ${m,,} ${m^^} ${m//\//-}""",
    "branches": r"""
        if [ "$NNODES" -gt 8 ]; then s=large; elif [[ $HOME == /home/* && -z "$Z" ]]; then s=mid
        else s=small; fi
        case "$1" in
            a | b) t=1 ;;
            fir*) t=2; [ -n "$EMPTY" ] && t=3 || u=4 ;;
            *) exit 1
        esac
        if ! { [ a = b ] || test 1 -ne 1; }; then v=5; fi
        (( NNODES > 2 )) && w=6
        (s=lost)
        launch $s $t $u $v $w
    """,
    "loops and functions": r"""
        function pick { chosen=$1; return; chosen=never; }
        go() {
            local extra="$2"
            launch "$1" $extra $chosen "${all[@]}"
        }
        for n in 1 2 3; do [ $n = 2 ] && continue; all+=(n$n); done
        while [[ $# -gt 0 ]]; do pick "$1"; shift; done
        go 'a b' c
        exit
        launch never
    """,
    "slices": r"""
        set -- a "b c" d e; A=(p q "r s" t); w=Qwen2.5; n=2
        launch "${@:2}" ${@:2:1} "${*:3}" "${@: -1}" "${@:5}" "${@:$#}" "${@:1:$#-1}" "${@:n}" "${!#}" "${!n}"
        launch "${A[@]:1:2}" "${A[@]:n}" "${A[-1]}" "${A[n]}" "${A[$n-1]}" "${A[@]/q/x}" "${A[@]: -9}"
        launch ${w:0:4} ${w:4} ${w: -3} ${w:1:-1} ${w::1} "${w:9}"
        A[1]=new; A[4]=last; A[0]+=p; shift $((n + 1)); shift 5; set -eu
        launch "${A[@]}" "$@"
    """,
    "documents": "cat > /dev/null <<'END'\nlaunch no (\nEND\nunset HOME\nX=1 launch a$HOME; eval \"launch 'b c'\"",
}


def launches(script):
    walk = Walk(ARGUMENTS, ENVIRONMENT)
    walk.follow(script)
    return [call.words[1:] for call in walk.calls if call.words[0] == "launch"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_arguments_are_those_that_bash_passes(name, tmp_path):
    program = f"launch() {{ printf '%s\\0' \"$@\"; printf '\\1'; }}\n{SCRIPTS[name]}"
    environment = ENVIRONMENT | {"PATH": "/usr/bin:/bin"}
    run = subprocess.run(["bash", "-c", program, "-", *ARGUMENTS], env=environment, cwd=tmp_path, capture_output=True)
    wanted = [call.split("\0")[:-1] for call in run.stdout.decode().split("\1")[:-1]]
    assert wanted
    assert [list(map(unknowns.as_bash_has_it, words)) for words in launches(SCRIPTS[name])] == wanted


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("x=$(nproc --all)", "$(nproc...)"),
        ("x=$((`nproc` * 2))", "$(nproc...)"),
        ("x=1; if [ -d /data ]; then x=2; fi", "[...]"),
        ("x=1; grep -q a b && x=2", "the-result-of-a-command"),
        ("D=${D:-$(probe)}; case $D in gpu) x=1;; npu) x=2;; esac", "Set D in the environment"),
        ("x=$MODEL_DIR/qwen", "Set MODEL_DIR in the environment"),
        ("x=$((GPUS * 2))", "Set GPUS in the environment"),
        ("x=$((1 / 0))", "$((...))"),
    ],
)
def test_what_only_running_would_tell_is_marked(script, cause):
    [[value]] = launches(f'{script}\nlaunch "x=$x"')
    assert cause in unknowns.explain(value)


def test_a_guard_leaves_the_values_known():
    assert launches("x=1; if [ ! -f data ]; then x=2; exit 1; fi; which python || exit; launch $x") == [["1"]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("a=1\nlaunch 'open", "line 2: this ' is never closed"),
        ("if true; then\nlaunch", "line 2: `elif` or `else` or `fi` is missing"),
        ("launch\n)", "line 2: a command is missing"),
        ("while true; do :; done", "Remove its loop"),
        ("a=xxxxxxxx; while true; do a=$a$a; done", "a word expands"),
    ],
)
def test_a_broken_script_is_refused(script, message):
    with pytest.raises(InputError, match=message):
        launches(script)
