#!/bin/bash
# Runs in the virtual machine of test_service.py, which has put the package at /gpud.deb. Each
# check_ function runs in turn, and leaves the service as it found it unless it is the last.
# shellcheck disable=SC2317 # They are called by name.
INI=/etc/gpud/gpud.ini
DIGITS=/usr/share/gpud/digits
DROP_IN=/run/systemd/system/gpud.service.d/test.conf

show() {
    systemctl show -P "$1" gpud.service
}

# Unlike "!", this stops a check when the command succeeds.
fails() {
    if "$@"; then return 1; fi
}

await() {
    for _ in {1..240}; do
        if "$@"; then return; fi
        sleep 0.5
    done
    return 1
}

has_restarted() {
    (($(show NRestarts) >= $1))
}

answers() {
    head -3 $DIGITS/images.csv >/tmp/three.csv
    gpud-cli infer "${1:-digits}" /tmp/three.csv >/dev/null
}

override() {
    mkdir -p "${DROP_IN%/*}"
    printf '%s\n' '[Service]' "$@" >$DROP_IN
    systemctl daemon-reload
}

check_installing_starts_it_and_the_default_processor_computes() {
    dpkg -i /gpud.deb
    cp $INI /good.ini
    # Given two units, it would succeed if either were active.
    systemctl is-active gpud.service
    systemctl is-active gpud.socket
    answers
    gpud-cli infer digits $DIGITS/images.csv >/dev/null
    fails has_restarted 1
}

check_only_the_group_may_connect() {
    fails setpriv --reuid nobody --regid nogroup --clear-groups gpud-cli status
    setpriv --reuid nobody --regid gpud --clear-groups gpud-cli status
}

check_a_loaded_model_outlives_a_kill() {
    gpud-cli load pushed $DIGITS/digits.onnx
    systemctl kill -s KILL gpud.service
    await has_restarted 1
    answers pushed
}

check_mending_a_wrong_key_and_restarting_is_enough() {
    printf '[server]\nwrong-key = 1\n' >$INI
    fails systemctl restart gpud
    fails gpud-cli status
    await fails systemctl is-active gpud.socket
    (($(journalctl -u gpud | grep -c wrong-key) <= 2))
    cp /good.ini $INI
    systemctl restart gpud
    answers
}

check_mending_a_wrong_path_and_restarting_is_enough() {
    printf '[server]\ntoken-file = /absent\n' >$INI
    fails systemctl restart gpud
    await has_restarted 2
    test "$(show StartLimitIntervalUSec)" = 0
    cp /good.ini $INI
    systemctl restart gpud
    answers
}

check_the_sandbox_lets_in_wsl_and_mps() {
    mkdir /tmp/nvidia-mps /tmp/other
    mknod -m 666 /dev/other c 4 64
    override 'ExecStartPre=sh -c "test ! -e /tmp/other && ! (true >/dev/other)"'
    systemctl restart gpud
    mv /dev/other /dev/dxg
    chmod 777 /tmp/nvidia-mps
    override 'ExecStartPre=sh -c "true >/dev/dxg && touch /tmp/nvidia-mps/seen"'
    systemctl restart gpud
    test -e /tmp/nvidia-mps/seen
    override
}

check_an_upgrade_restarts_our_own_binary() {
    install /bin/false /usr/local/bin/gpud
    before=$(show MainPID)
    dpkg -i /gpud.deb
    test "$(show MainPID)" != "$before"
    test "$(readlink "/proc/$(show MainPID)/exe")" = /usr/bin/gpud
    answers
}

check_another_products_unit_is_left_alone() {
    dpkg --purge gpud
    fails systemctl is-active gpud.service gpud.socket
    printf '%s\n' '[Service]' 'ExecStart=sleep 9999' '[Install]' 'WantedBy=multi-user.target' \
        >/etc/systemd/system/gpud.service
    systemctl enable --now gpud.service
    before=$(show MainPID)
    dpkg -i /gpud.deb
    fails systemctl is-enabled gpud.socket

    echo 'FLAGS=--device cpu' >/etc/gpud/0.env
    systemctl start gpud@0
    GPUD_SERVER=/run/gpud/0.sock answers
    dpkg --purge gpud
    fails systemctl is-active gpud@0
    test "$(show MainPID)" = "$before"
    systemctl is-enabled gpud.service
}

mapfile -t checks < <(grep -o '^check_[a-z_]*' "$0")
for check in "${checks[@]}"; do
    echo "==== begin $check"
    (
        set -ex
        "$check"
    ) 2>&1
    status=$?
    ((status == 0)) || journalctl --no-pager -n 25 -u 'gpud*'
    echo "==== end $check $status"
done
systemctl poweroff --force --force
