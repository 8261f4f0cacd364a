# shellcheck shell=sh
# NVIDIA's GPU monitor also has a gpud.service, in a folder that overrides ours. A copy of ours that
# the administrator has put there still names our binary or our configuration.
service_is_ours() {
    for folder in /etc /run /usr/local/lib; do
        file=$DPKG_ROOT$folder/systemd/system/gpud.service
        if [ -f "$file" ]; then
            grep -Eq '^ExecStart=(/usr/bin/gpud( |$)|.*/etc/gpud/gpud.ini)' "$file"
            return
        fi
    done
}
