<launch>
  <arg name="params_file" default="$(find-pkg-share edgespec_ros)/config/edgespec.yaml"/>
  <arg name="namespace" default=""/>
  <node pkg="edgespec_ros" exec="node" name="edgespec" namespace="$(var namespace)"
        output="screen" respawn="true" respawn_delay="3">
    <param from="$(var params_file)"/>
  </node>
</launch>
